#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/find_checkpoint.hpp"
#include "shardopt/detail/checkpoint/manifest_parts.hpp"
#include "shardopt/detail/checkpoint/reader.hpp"
#include "shardopt/detail/checkpoint/source.hpp"
#include "shardopt/detail/checkpoint/weight_set.hpp"
#include "shardopt/detail/io/text.hpp"

namespace shardopt::detail::checkpoint {

/// The weights of a Hugging Face model or of a checkpoint, by name. It reads only their headers.
class WeightFiles {
 public:
  struct Entry {
    /// Its `bytes` give only its size.
    StoredTensor tensor;
    /// Its name in the files.
    std::string stored_as;
    std::vector<Piece> pieces;

    [[nodiscard]] StoredArray array() const { return {stored_as, tensor.dtype, pieces}; }
  };

  /// `path` is a file, an index or their folder, or the folder of a run or of a checkpoint.
  /// The reader is that `part` of a model in `parts`.
  explicit WeightFiles(Path path, int part = 0, int parts = 1) {
    if (!is_there(path)) path = with_index(path);
    if (is_folder(path) && !find_usual_weights_in(path) &&
        (holds_checkpoint(path) || !steps_in(path).empty())) {
      add_checkpoint(find_checkpoint(path), part, parts);
      return;
    }
    if (is_folder(path)) path = find_weights_in(path);
    if (lower_case(path.extension().string()) != ".json") {
      add_file(path, nullptr);
      return;
    }
    files_.file(files_.add(path));  // An export replaces the index before any shard.
    const std::string text = read_text(path, max_header_bytes);
    for (const auto& [file_name, names] : parsing(path, [&] { return parse_index(text); }))
      add_file(path.parent_path() / file_name, &names);
  }
  WeightFiles(const WeightFiles&) = delete;
  WeightFiles& operator=(const WeightFiles&) = delete;

  [[nodiscard]] FileSet& file_set() { return files_; }
  /// The safetensors files, unless they are a checkpoint's.
  [[nodiscard]] const std::vector<Path>& files() const { return paths_; }
  [[nodiscard]] const std::map<std::string, Entry, std::less<>>& tensors() const {
    return tensors_;
  }
  /// Tells the checkpoints of a run apart.
  [[nodiscard]] std::int64_t sequence() const { return manifest_ ? manifest_->order.sequence : 0; }

  /// Of the tensors that could be a parameter.
  [[nodiscard]] std::map<std::string, Shape> shapes() const {
    std::map<std::string, Shape> all;
    for (const auto& [name, entry] : tensors_) {
      if (is_weight_float(entry.tensor.dtype) && entry.tensor.shape.size() <= Shape::max_dimensions)
        all.emplace(name, entry.tensor.shape);
    }
    return all;
  }

  /// It borrows from this object.
  [[nodiscard]] Source source(std::string origin) {
    Source source{
        Source::Kind::weights, std::move(origin), {}, &files_, [this](const auto& wanted) {
          return read_buffers(wanted);
        }};
    for (const auto& [name, entry] : tensors_) {
      SourceParam& param = source.params.emplace_back(
          SourceParam{name, {}, entry.tensor.shape, entry.tensor.dtype, entry.array()});
      for (auto [tie, end] = ties_.equal_range(name); tie != end; ++tie) {
        if (!tensors_.contains(tie->second)) param.aliases.push_back(tie->second);
      }
    }
    return source;
  }

  /// Reads the tensors that are `wanted` whole, and a checkpoint's buffers of rank 0.
  BufferMap read_buffers(const std::function<bool(const std::string& name)>& wanted) {
    BufferMap buffers = manifest_ ? checkpoint::read_buffers(files_.open(0)) : BufferMap();
    Reader reader(&files_);
    for (const auto& [name, entry] : tensors_) {
      if (!wanted(name) || dtype_bytes(entry.tensor.dtype) == 0) continue;
      Buffer& buffer = buffers[name] = {entry.tensor.dtype, entry.tensor.shape};
      buffer.bytes.resize(static_cast<std::size_t>(entry.tensor.bytes.size()));
      reader.want(entry.array(), {0, Shape::max_elements},
                  [&buffer](std::int64_t first, std::span<const std::byte> bytes) {
                    std::memcpy(buffer.bytes.data() + (first * dtype_bytes(buffer.dtype)),
                                bytes.data(), bytes.size());
                  });
    }
    reader.load();
    return buffers;
  }

 private:
  /// An export to a file's name leaves an index in its place if it has several shards.
  static Path with_index(const Path& path) {
    const std::optional<WeightSet> set = WeightSet::named(path.filename().string());
    if (set && is_there(path.parent_path() / set->index()))
      return path.parent_path() / set->index();
    require_new_run(path);
    return path;
  }

  /// With no `names`, all of its tensors.
  void add_file(const Path& path, const std::vector<std::string>* names) {
    const std::size_t index = files_.add(paths_.emplace_back(path));
    const TensorFile file = files_.open(index);
    const auto& stored = file.header().tensors;
    const auto add = [&](const std::string& name, const StoredTensor& tensor) {
      const std::int64_t width = std::max<std::int64_t>(1, dtype_bytes(tensor.dtype));
      tensors_.emplace(name, Entry{tensor, name, {{index, {0, tensor.bytes.size() / width}}}});
    };
    for (const auto& [name, target] : file.header().metadata) {
      if (stored.contains(target)) ties_.emplace(target, name);
    }
    if (names == nullptr) {
      for (const auto& [name, tensor] : stored) add(name, tensor);
      return;
    }
    for (const std::string& name : *names) {
      const auto found = stored.find(name);
      if (found == stored.end()) {
        fail<FileError>("'{}' lacks '{}', which the index puts there", path.string(),
                        shortened(name));
      }
      add(name, found->second);
    }
  }

  void add_checkpoint(const Path& folder, int part, int parts) {
    Manifest whole = read_manifest(folder);
    files_ = FileSet(folder, manifest_.emplace(parsing(folder, [&] {
      return manifest_for(std::move(whole), part, parts);
    })));
    for (const SavedParam& param : manifest_->params) {
      if (param.is_left_out()) continue;
      const StoredArray array = manifest_->weight(param);
      StoredTensor tensor{array.dtype, {param.shape.begin(), param.shape.end()}};
      tensor.bytes = {0, stored_bytes(tensor)};
      tensors_.emplace(param.name, Entry{tensor, array.tensor, param.pieces});
      for (const std::string& alias : param.aliases) ties_.emplace(param.name, alias);
    }
  }

  std::optional<Manifest> manifest_;
  FileSet files_;
  std::vector<Path> paths_;
  std::map<std::string, Entry, std::less<>> tensors_;
  /// A tied weight is stored once. These lead from that name to its others.
  std::multimap<std::string, std::string> ties_;
};

}  // namespace shardopt::detail::checkpoint
