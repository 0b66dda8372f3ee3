#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/export_target.hpp"
#include "shardopt/detail/checkpoint/safetensors.hpp"
#include "shardopt/detail/checkpoint/weight_names.hpp"
#include "shardopt/detail/device/host_copier.hpp"
#include "shardopt/detail/engine/buffers.hpp"

namespace shardopt::detail::checkpoint {

/// The indices of the parameters that an export holds. Throws UsageError if there are none, or for
/// a bad option.
inline std::vector<std::size_t> choose_exported(const std::vector<SavedParam>& params,
                                                const ExportOptions& options) {
  require_at_least("export: max_shard_bytes",
                   static_cast<double>(options.max_shard_bytes.value_or(1)), 1);
  if (is_integer(options.dtype)) fail("export: the dtype must be fp32, fp16 or bf16");
  require_prefix_used("export", params, options.prefix);
  std::vector<std::size_t> chosen;
  for (std::size_t index = 0; index < params.size(); ++index) {
    const bool wanted = !options.trainable_only || !params[index].frozen;
    if (wanted && !names_in_file(params[index], options.prefix).empty()) chosen.push_back(index);
  }
  if (chosen.empty()) fail("export: only trainable parameters are wanted, and there are none");
  return chosen;
}

/// Safetensors files of whole tensors, whose parts may arrive in any order.
class ExportFiles {
 public:
  ExportFiles(const Path& path, const std::vector<SavedParam>& params, const BufferMap& buffers,
              const ExportOptions& options)
      : target_(path, options.max_shard_bytes.has_value()), of_param_(params.size()) {
    if (options.trainable_only) require_no_frozen_weights_there(params, options.prefix);
    for (const std::size_t index : choose_exported(params, options)) {
      const Shape& shape = params[index].shape;
      const DType type = params[index].is_integer() ? *params[index].type : options.dtype;
      of_param_[index] = tensors_.size();
      tensors_.push_back({names_in_file(params[index], options.prefix),
                          {std::string(dtype_name(type)), {shape.begin(), shape.end()}}});
      parameters_ += shape.elements();
    }
    for (const auto& [name, buffer] : buffers) {
      if (options.trainable_only || !name.starts_with(options.prefix)) continue;
      tensors_.push_back(
          {{name.substr(options.prefix.size())}, {buffer.dtype, buffer.shape}, &buffer.bytes});
    }

    target_.remove_partials();
    std::vector<Tensor*> shard;
    std::int64_t filled = 0;
    for (Tensor& tensor : tensors_) {
      const std::int64_t bytes = stored_bytes(tensor.stored);
      if (!shard.empty() && options.max_shard_bytes && filled + bytes > *options.max_shard_bytes) {
        create_shard(std::exchange(shard, {}));
        filled = 0;
      }
      shard.push_back(&tensor);
      filled += bytes;
    }
    create_shard(shard);
  }

  void write(std::size_t param, const Values& values) {
    const Tensor& tensor = tensors_[of_param_[param]];
    const DType type = dtype_named(tensor.stored.dtype).value();
    if (type == DType::fp16 && values.type != type) require_fits_fp16(tensor, values);
    const Values rounded = convert_(values, type);
    const std::int64_t width = size_of(type);
    open(tensor.shard)
        .write(tensor.offset + (values.elements.begin * width),
               {rounded.data, static_cast<std::size_t>(values.elements.size() * width)});
  }

  /// Returns the file, or the index.
  Path finish() {
    close();
    return target_.commit([&](const std::vector<std::string>& names) {
      Json index = {{"metadata", {{"total_parameters", parameters_}}}};
      std::int64_t total = 0;
      for (const Tensor& tensor : tensors_) {
        index["weight_map"][tensor.names.front()] = names[tensor.shard];
        total += stored_bytes(tensor.stored);
      }
      index["metadata"]["total_size"] = total;
      return index.dump(2) + "\n";
    });
  }

  [[nodiscard]] std::size_t tensor_count() const { return tensors_.size(); }
  /// Of the safetensors files.
  [[nodiscard]] std::int64_t bytes() const { return bytes_; }

 private:
  struct Tensor {
    /// A tied weight has several.
    std::vector<std::string> names;
    StoredTensor stored;
    /// A buffer's values.
    const std::string* bytes = nullptr;
    std::size_t shard = 0;
    std::int64_t offset = 0;
  };

  /// Those shards would go, and may be the only copy of the weights that this export leaves out.
  void require_no_frozen_weights_there(const std::vector<SavedParam>& params,
                                       const std::string& prefix) const {
    const std::optional<Path> index = target_.old_index();
    if (!index) return;
    const std::string text = read_text(*index, max_header_bytes);
    Names listed;
    for (const auto& [file, names] : parsing(*index, [&] { return parse_index(text); }))
      listed.insert(names.begin(), names.end());
    for (const SavedParam& param : params) {
      for (const std::string& name : names_in_file(param, prefix)) {
        if (!param.frozen || !listed.contains(name)) continue;
        fail<FileError>(
            "the trainable weights would replace '{}' and its shards, which hold the frozen '{}'. "
            "Export them under another name",
            index->string(), name);
      }
    }
  }

  /// Writes its header and its buffers.
  void create_shard(std::vector<Tensor*> tensors) {
    std::ranges::sort(tensors, {}, [](const Tensor* each) {
      return std::pair(-dtype_bytes(each->stored.dtype), each);
    });
    HeaderWriter writer;
    for (Tensor* tensor : tensors) {
      const std::vector<std::string>& names = tensor->names;
      tensor->offset = writer.add(names.front(), tensor->stored);
      // The format stores a tied weight once. Its other names are noted as safetensors' save_model
      // does.
      for (std::size_t i = 1; i < names.size(); ++i) writer.note(names[i], names.front());
    }
    writer.note("format", "pt");
    const std::string header = writer.bytes();
    close();
    const File& file = file_.emplace(File::create(paths_.emplace_back(target_.add_shard())));
    file.write(0, std::as_bytes(std::span(header)));
    bytes_ += std::ssize(header);
    for (Tensor* tensor : tensors) {
      tensor->shard = paths_.size() - 1;
      tensor->offset += std::ssize(header);
      bytes_ += stored_bytes(tensor->stored);
      if (tensor->bytes != nullptr)
        file.write(tensor->offset, std::as_bytes(std::span(*tensor->bytes)));
    }
  }

  /// One at a time, since there may be more shards than descriptors.
  const File& open(std::size_t shard) {
    if (file_ && file_->path() == paths_[shard]) return *file_;
    close();
    return file_.emplace(File::open_to_write(paths_[shard]));
  }

  void close() {
    if (file_) file_->sync_and_close();
    file_.reset();
  }

  void require_fits_fp16(const Tensor& tensor, const Values& values) {
    constexpr float rounds_to_infinity = 65520;
    const auto* floats = reinterpret_cast<const float*>(convert_(values, DType::fp32).data);
    for (std::int64_t i = 0; i < values.elements.size(); ++i) {
      if (std::abs(floats[i]) >= rounds_to_infinity && is_finite(floats[i])) {
        fail<FileError>("'{}' holds {}, which is too large for fp16. Export as bf16 or fp32",
                        tensor.names.front(), floats[i]);
      }
    }
  }

  ExportTarget target_;
  std::vector<Tensor> tensors_;
  /// Indices into those.
  std::vector<std::size_t> of_param_;
  std::int64_t parameters_ = 0;
  std::int64_t bytes_ = 0;
  /// By shard.
  std::vector<Path> paths_;
  std::optional<File> file_;
  Converter convert_;
};

}  // namespace shardopt::detail::checkpoint
