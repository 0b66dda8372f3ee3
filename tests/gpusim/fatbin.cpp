// nvcc's container format is not documented. The offsets are those that CUDA 12 and 13 write.

#include <cstring>

#include "fault.hpp"
#include "ptx.hpp"

namespace gpusim {
namespace {

template <class T>
T field(const void* record, std::size_t offset) {
  T value{};
  std::memcpy(static_cast<void*>(&value), static_cast<const char*>(record) + offset, sizeof value);
  return value;
}

}  // namespace

std::string_view find_ptx(const void* fatbin_wrapper, int architecture) {
  constexpr std::uint16_t ptx_kind = 1;
  if (field<std::uint32_t>(fatbin_wrapper, 0) != 0x466243B1) fault("unknown fatbin wrapper");
  const auto* fatbin = field<const char*>(fatbin_wrapper, 8);
  if (field<std::uint32_t>(fatbin, 0) != 0xBA55ED50) fault("unknown fatbin");

  const char* entry = fatbin + field<std::uint16_t>(fatbin, 6);
  const char* end = entry + field<std::uint64_t>(fatbin, 8);
  while (entry < end) {
    const char* payload = entry + field<std::uint32_t>(entry, 4);
    const auto size = field<std::uint64_t>(entry, 8);
    if (field<std::uint16_t>(entry, 0) == ptx_kind &&
        field<std::int32_t>(entry, 28) == architecture) {
      if (field<std::uint32_t>(entry, 16) != 0)
        fault("the PTX is compressed: pass nvcc --no-compress");
      return {payload, strnlen(payload, size)};
    }
    entry = payload + size;
  }
  fault("the program holds no PTX for compute_{}", architecture);
}

}  // namespace gpusim
