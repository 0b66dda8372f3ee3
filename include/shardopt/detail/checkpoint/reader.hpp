#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/manifest_text.hpp"
#include "shardopt/detail/checkpoint/tensor_file.hpp"
#include "shardopt/detail/device/host_copier.hpp"

namespace shardopt::detail::checkpoint {

/// The safetensors files of a checkpoint or of a model. A file stays open once it has been used, so
/// what has been verified can still be read after another job has removed or replaced it.
class FileSet {
 public:
  FileSet() = default;
  /// `manifest` must outlive it.
  FileSet(const Path& folder, const Manifest& manifest) {
    for (const FileRecord& record : manifest.files)
      members_.push_back({folder / record.name, &record});
  }

  /// Returns its index.
  std::size_t add(const Path& path) {
    members_.push_back({path});
    return members_.size() - 1;
  }

  std::shared_ptr<const File> file(std::size_t index) {
    Member& member = members_[index];
    if (member.file) return member.file;
    auto opened = std::make_shared<const File>(File::open(member.path));
    if (opened->may_stay_open()) member.file = opened;
    return opened;
  }

  TensorFile open(std::size_t index) { return TensorFile(file(index), members_[index].record); }

  /// Throws if one of the open files has been replaced.
  void require_unchanged() const {
    for (const Member& member : members_) {
      if (member.file && member.record == nullptr && !member.file->is_at_its_path())
        fail<FileError>("'{}' was replaced while it was being opened", member.path.string());
    }
  }

 private:
  struct Member {
    Path path;
    const FileRecord* record = nullptr;
    std::shared_ptr<const File> file{};
  };

  std::vector<Member> members_;
};

/// The bytes of one tensor of a rank's file.
inline std::string read_saved_tensor(const Path& folder, int rank, const std::string& name) {
  const Manifest manifest = read_manifest(folder);
  if (rank < 0 || rank >= std::ssize(manifest.files))
    fail<FileError>("'{}' has no file of rank {}", folder.string(), rank);
  TensorFile file = FileSet(folder, manifest).open(static_cast<std::size_t>(rank));
  const auto found = file.header().tensors.find(name);
  if (found == file.header().tensors.end())
    fail<FileError>("'{}' has no '{}'", file.path().string(), shortened(name));
  return file.text(found->second.bytes);
}

/// The buffers of a module in one rank's file.
inline BufferMap read_buffers(TensorFile file) {
  BufferMap buffers;
  for (const auto& [name, tensor] : file.header().tensors) {
    if (name == format_1_buffers) {
      const std::string bytes = file.text(tensor.bytes);
      return parsing(file.path(), [&] { return parse_format_1_buffers(bytes); });
    }
    if (name.starts_with(buffer_prefix)) {
      buffers[name.substr(buffer_prefix.size())] = {tensor.dtype, tensor.shape,
                                                    file.text(tensor.bytes)};
    }
  }
  return buffers;
}

/// Reads ranges of arrays, however they were sharded. Ranges are first asked for, and then read
/// file by file and in the order of their bytes, so that each pass reads a chunk once.
class Reader {
 public:
  /// `first` counts the array's values from its start.
  using RawConsumer = std::function<void(std::int64_t first, std::span<const std::byte> bytes)>;
  using Consumer = std::function<void(const Values& values)>;
  /// Told of each part's bytes as it is read.
  using Progress = std::function<void(std::int64_t bytes)>;

  /// `files` may be null if all pieces are in memory.
  explicit Reader(FileSet* files) : files_(files) {}

  /// `elements`, and the indices that `consume` gets, count in the slice `of`. Unless the pieces
  /// are of that same slice, each element must have a value of its own.
  void want(const StoredArray& array, Range elements, const RawConsumer& consume,
            const SliceMap& of = {}) {
    for (const Piece& piece : array.pieces) {
      if (piece.of == of) {
        want_piece(array, piece, elements, consume);
      } else if (!elements.empty() && !piece.of.is_beside(of)) {
        const Range around{piece.of.before(of.in_whole(elements.begin)),
                           piece.of.before(of.in_whole(elements.end - 1) + 1)};
        want_piece(array, piece, around, sliced(consume, dtype_bytes(array.dtype), piece.of, of));
      }
    }
  }

  /// For an array whose type is a DType.
  void want_values(const StoredArray& array, Range elements, const Consumer& consume,
                   const SliceMap& of = {}) {
    const DType type = dtype_named(array.dtype).value();
    want(
        array, elements,
        [=](std::int64_t first, std::span<const std::byte> bytes) {
          consume({bytes.data(), {first, first + (std::ssize(bytes) / size_of(type))}, type});
        },
        of);
  }

  /// `load` then also finds damage in the trainer's own arrays in this file.
  void want_arrays_verified(std::size_t file) {
    requests_[file];
    with_arrays_.insert(file);
  }

  [[nodiscard]] std::int64_t wanted_bytes() const {
    std::int64_t total = 0;
    for (const auto& [file, requests] : requests_) {
      for (const Request& request : requests)
        total += request.wanted.size() * dtype_bytes(request.dtype);
    }
    return total;
  }

  void load(const Progress& progress = {}) const {
    for (const Request& request : in_memory_) {
      const std::int64_t width = std::max<std::int64_t>(1, dtype_bytes(request.dtype));
      request.wanted.in_chunks(chunk_bytes / width, [&](Range part) {
        request.consume(part.begin, {request.data + ((part.begin - request.stored.begin) * width),
                                     static_cast<std::size_t>(part.size() * width)});
      });
    }
    // All at once, which leaves another job the least time to remove one.
    for (const auto& [index, requests] : requests_) files_->file(index);
    for (const auto& [index, requests] : requests_) {
      TensorFile file = files_->open(index);
      std::vector<std::pair<Range, const Request*>> places;
      for (const Request& request : requests) places.emplace_back(locate(file, request), &request);
      std::ranges::sort(places, {}, [](const auto& place) { return place.first.begin; });
      for (const auto& place : places) {
        const Request& request = *place.second;
        const std::int64_t width = dtype_bytes(request.dtype);
        file.read(place.first, [&](std::int64_t offset, std::span<const std::byte> bytes) {
          if (request.consume)
            request.consume(request.wanted.begin + ((offset - place.first.begin) / width), bytes);
          if (progress) progress(std::ssize(bytes));
        });
      }
      if (!with_arrays_.contains(index)) continue;
      for (const auto& [name, tensor] : file.header().tensors) {
        if (name.starts_with(array_prefix)) file.read(tensor.bytes, [](auto&&...) {});
      }
    }
  }

 private:
  struct Request {
    std::string tensor;
    std::string dtype;
    // Values, counted from the start of the array.
    Range stored;
    Range wanted;
    /// It may be empty.
    RawConsumer consume;
    const std::byte* data;
  };

  void want_piece(const StoredArray& array, const Piece& piece, Range elements,
                  const RawConsumer& consume) {
    const Range wanted = elements.within(piece.elements);
    if (wanted.empty()) return;
    (piece.data != nullptr ? in_memory_ : requests_[piece.file])
        .push_back({array.tensor, array.dtype, array.values(piece.elements), array.values(wanted),
                    consume, piece.data});
  }

  /// Takes values of the slice `stored`, and passes on those that are in the slice `wanted`.
  static RawConsumer sliced(const RawConsumer& consume, std::int64_t width, const SliceMap& stored,
                            const SliceMap& wanted) {
    return [=](std::int64_t first, std::span<const std::byte> bytes) {
      stored.for_each_shared_run({first, first + (std::ssize(bytes) / width)}, wanted,
                                 [&](Range run, std::int64_t index) {
                                   consume(index, {bytes.data() + ((run.begin - first) * width),
                                                   static_cast<std::size_t>(run.size() * width)});
                                 });
    };
  }

  static Range locate(const TensorFile& file, const Request& request) {
    const auto found = file.header().tensors.find(request.tensor);
    const std::int64_t width = dtype_bytes(request.dtype);
    if (found == file.header().tensors.end() || found->second.dtype != request.dtype ||
        found->second.bytes.size() != request.stored.size() * width ||
        file.splits_values(found->second)) {
      fail<FileError>("'{}' does not hold '{}' as the manifest describes it", file.path().string(),
                      shortened(request.tensor));
    }
    const Range values = request.wanted.shifted(-request.stored.begin);
    return Range{values.begin * width, values.end * width}.shifted(found->second.bytes.begin);
  }

  FileSet* files_;
  std::vector<Request> in_memory_;
  std::map<std::size_t, std::vector<Request>> requests_;
  std::set<std::size_t> with_arrays_;
};

}  // namespace shardopt::detail::checkpoint
