#pragma once

// The header of a safetensors file: 8 bytes of length, and JSON that places each tensor.

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/range.hpp"
#include "shardopt/detail/io/json.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/shape.hpp"

namespace shardopt::detail::checkpoint {

static_assert(std::endian::native == std::endian::little,
              "shardopt: safetensors files are little-endian");

inline constexpr std::int64_t length_bytes = 8;
inline constexpr std::int64_t max_header_bytes = 100'000'000;
inline constexpr std::string_view metadata_key = "__metadata__";

inline std::string_view dtype_name(DType type) {
  constexpr std::array names = {"F32", "F16", "BF16", "I8", "U8"};
  return names[static_cast<std::size_t>(type)];
}

inline std::optional<DType> dtype_named(std::string_view name) {
  for (const DType type : all_dtypes) {
    if (name == dtype_name(type)) return type;
  }
  return std::nullopt;
}

inline bool is_weight_float(std::string_view name) {
  return !is_integer(dtype_named(name).value_or(DType::int8));
}

/// 0 for a type of less than a byte, or one that the format has gained since. Nothing reads those.
inline std::int64_t dtype_bytes(std::string_view name) {
  constexpr std::array<std::pair<std::string_view, int>, 15> sizes = {{{"F32", 4},
                                                                       {"F16", 2},
                                                                       {"BF16", 2},
                                                                       {"U8", 1},
                                                                       {"F64", 8},
                                                                       {"I64", 8},
                                                                       {"U64", 8},
                                                                       {"I32", 4},
                                                                       {"U32", 4},
                                                                       {"I16", 2},
                                                                       {"U16", 2},
                                                                       {"I8", 1},
                                                                       {"BOOL", 1},
                                                                       {"F8_E4M3", 1},
                                                                       {"F8_E5M2", 1}}};
  for (const auto& [known, bytes] : sizes) {
    if (known == name) return bytes;
  }
  return 0;
}

struct StoredTensor {
  std::string dtype;
  std::vector<std::int64_t> shape;
  /// In the file, from its first byte.
  Range bytes{};

  [[nodiscard]] bool has_shape(const Shape& wanted) const {
    return std::ranges::equal(shape, wanted);
  }
};

struct Header {
  std::map<std::string, StoredTensor, std::less<>> tensors;
  std::map<std::string, std::string, std::less<>> metadata;
};

inline std::vector<std::int64_t> parse_dimensions(const Field& list) {
  std::vector<std::int64_t> dimensions;
  std::int64_t product = 1;
  for (const Field& item : list.items()) {
    const std::int64_t factor = std::max<std::int64_t>(1, dimensions.emplace_back(item.count()));
    if (product > Shape::max_elements / factor)
      fail<FileError>("the shape has more than 2^48 elements");
    product *= factor;
  }
  return dimensions;
}

inline std::int64_t stored_bytes(const StoredTensor& tensor) {
  std::int64_t bytes = dtype_bytes(tensor.dtype);
  for (const std::int64_t dimension : tensor.shape) bytes *= dimension;
  return bytes;
}

/// The length of the JSON, from a file's first bytes.
inline std::int64_t json_length(std::string_view start, std::int64_t file_bytes) {
  std::uint64_t length = 0;
  if (file_bytes < length_bytes)
    fail<FileError>("{} bytes are too few for a safetensors file", file_bytes);
  std::memcpy(&length, start.data(), sizeof length);
  if (start.starts_with("version ")) fail<FileError>("this is a Git LFS pointer. Run git lfs pull");
  if (length > max_header_bytes) {
    fail<FileError>(
        "this is no safetensors file, or its header is past the limit of {} bytes{}",
        max_header_bytes,
        start.starts_with("PK") ? ". PyTorch's own format must be converted first" : "");
  }
  if (std::cmp_greater(length, file_bytes - length_bytes))
    fail<FileError>("the file is cut short within its header");
  return static_cast<std::int64_t>(length);
}

inline StoredTensor parse_tensor(const Field& entry, std::int64_t data_start) try {
  StoredTensor tensor{entry["dtype"].text(), parse_dimensions(entry["shape"])};
  const std::vector<Field> offsets = entry["data_offsets"].pair();
  tensor.bytes = Range{offsets[0].count(), offsets[1].count()}.shifted(data_start);
  if (tensor.bytes.size() < 0 ||
      (dtype_bytes(tensor.dtype) > 0 && tensor.bytes.size() != stored_bytes(tensor))) {
    fail<FileError>("its offsets span {} bytes, which does not fit its shape and type",
                    tensor.bytes.size());
  }
  return tensor;
} catch (const FileError& error) {
  fail<FileError>("tensor '{}': {}", shortened(entry.name()), error.what());
}

/// Checks that the tensors fill the rest of the file exactly.
inline Header parse_header(std::string_view json, std::int64_t file_bytes) {
  const Json root = parse_json(json);
  std::int64_t end = length_bytes + std::ssize(json);
  Header header;
  std::vector<std::pair<std::int64_t, std::int64_t>> places;
  for (const Field& entry : Field(root, "the header").members()) {
    if (entry.name() != metadata_key) {
      const Range bytes =
          header.tensors.emplace(entry.name(), parse_tensor(entry, end)).first->second.bytes;
      places.emplace_back(bytes.begin, bytes.end);
    } else if (!root[metadata_key].is_null()) {
      for (const Field& note : entry.members()) header.metadata.emplace(note.name(), note.text());
    }
  }
  std::ranges::sort(places);
  for (const auto& [begin, next] : places) {
    if (begin != end)
      fail<FileError>("tensors overlap, or leave a gap, at byte {}", std::min(begin, end));
    end = next;
  }
  if (end != file_bytes) {
    fail<FileError>("the file has {} bytes, but its header describes {}{}", file_bytes, end,
                    file_bytes < end ? ". It was cut short" : "");
  }
  return header;
}

/// Lays tensors out end to end, in the order given. Add the widest types first, to align all.
class HeaderWriter {
 public:
  /// Returns where the tensor starts, counted from the end of the header.
  std::int64_t add(const std::string& name, const StoredTensor& tensor) {
    if (name == metadata_key)
      fail<FileError>("a safetensors file cannot hold a tensor named '{}'", name);
    const std::int64_t begin = std::exchange(end_, end_ + stored_bytes(tensor));
    root_[name] = {
        {"dtype", tensor.dtype}, {"shape", tensor.shape}, {"data_offsets", {begin, end_}}};
    return begin;
  }

  void note(const std::string& key, const std::string& value) { root_[metadata_key][key] = value; }

  /// All that comes before the data.
  [[nodiscard]] std::string bytes() const {
    std::string json = json_text(root_);
    const std::int64_t length = round_up(std::ssize(json), 8);
    if (length > max_header_bytes)
      fail<FileError>("the names of the tensors take more than {} bytes", max_header_bytes);
    json.resize(static_cast<std::size_t>(length), ' ');
    return std::string(reinterpret_cast<const char*>(&length), sizeof length) + json;
  }

 private:
  Json root_ = Json::object();
  std::int64_t end_ = 0;
};

}  // namespace shardopt::detail::checkpoint
