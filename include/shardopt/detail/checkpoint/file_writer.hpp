#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <span>
#include <vector>

#include "shardopt/detail/checkpoint/checksum.hpp"
#include "shardopt/detail/checkpoint/file_record.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail::checkpoint {

/// Consecutive bytes of a file, wherever they lie now.
struct Part {
  /// Copies some to the host.
  using Read = std::function<void(Range wanted, std::byte* target)>;

  std::int64_t bytes = 0;
  Read read;
};

using Parts = std::vector<Part>;

inline Part::Read read_host(const void* data) {
  return [data](Range wanted, std::byte* target) {
    std::copy_n(static_cast<const std::byte*>(data) + wanted.begin, wanted.size(), target);
  };
}

/// Writes `parts` end to end through one buffer, and syncs the file.
inline FileRecord write_shard_file(const Path& path, const Parts& parts) {
  File file = File::create(path);
  FileRecord record{path.filename().string()};
  std::vector<std::byte> buffer(chunk_bytes);
  std::size_t filled = 0;
  const auto flush = [&] {
    const std::span chunk = std::span(buffer).first(filled);
    record.checksums += checksum(chunk);
    file.write(record.bytes, chunk);
    record.bytes += std::ssize(chunk);
    filled = 0;
    constexpr std::int64_t batch = 8 * chunk_bytes;
    if (record.bytes % batch == 0) file.start_writeback({record.bytes - batch, record.bytes});
  };
  for (const Part& part : parts) {
    for (Range taken; taken.end < part.bytes;) {
      const auto room = static_cast<std::int64_t>(buffer.size() - filled);
      taken = {taken.end, std::min(part.bytes, taken.end + room)};
      part.read(taken, buffer.data() + filled);
      filled += static_cast<std::size_t>(taken.size());
      if (filled == buffer.size()) flush();
    }
  }
  if (filled > 0) flush();
  file.sync_and_close();
  return record;
}

}  // namespace shardopt::detail::checkpoint
