#pragma once

#include <sys/mman.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <new>

#include "shardopt/detail/base/fork.hpp"
#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/device/device_context.hpp"
#include "shardopt/memory_plan.hpp"

namespace shardopt::detail {

inline constexpr std::int64_t huge_page = std::int64_t{2} << 20U;

/// Aligned, pageable and not filled. Throws MemoryError.
inline Allocation allocate_untouched(std::int64_t bytes) {
  const bool huge = bytes >= huge_page;
  const auto aligned_to = static_cast<std::align_val_t>(huge ? huge_page : alignment);
  const auto size = static_cast<std::size_t>(bytes);
  auto* data = static_cast<std::byte*>(::operator new(size, aligned_to, std::nothrow));
  if (data == nullptr) fail<MemoryError>("cannot allocate {} of memory", format_bytes(bytes));
  const auto advise = [data, pages = size / huge_page * huge_page](int advice) {
    if (pages > 0) madvise(data, pages, advice);
  };
  Allocation owner(data, [=, fork_guard = ForkGuard()](std::byte* memory) {
    if (fork_guard.is_forked()) return;
    advise(MADV_DOFORK);
    ::operator delete(memory, aligned_to);
  });
  advise(MADV_DONTFORK);  // Or a data loader's worker would keep each page that a step then writes.
  advise(MADV_HUGEPAGE);  // A hint: failure only costs speed.
  return owner;
}

/// The same, but zero-filled. Its pages come only as they are used, so a trainer can free its whole
/// model while it fills the shards.
inline Allocation allocate_zeroed(std::int64_t bytes) {
  Allocation memory = allocate_untouched(bytes);
  std::int64_t cleared = bytes / huge_page * huge_page;
  if (madvise(memory.get(), static_cast<std::size_t>(cleared), MADV_DONTNEED) != 0) cleared = 0;
  std::fill(memory.get() + cleared, memory.get() + bytes, std::byte{0});
  return memory;
}

}  // namespace shardopt::detail
