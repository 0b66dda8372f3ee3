#pragma once

#include <cstdint>
#include <string>

namespace shardopt::detail::checkpoint {

/// The sizes of the opaque bytes in one rank's file.
struct OpaqueBytes {
  /// The trainer's own.
  std::int64_t state = 0;
  std::int64_t attachment = 0;
};

/// What a manifest knows of one rank's file.
struct FileRecord {
  std::string name;
  std::int64_t bytes = 0;
  /// Of each chunk, end to end.
  std::string checksums{};
  OpaqueBytes opaque{};
};

}  // namespace shardopt::detail::checkpoint
