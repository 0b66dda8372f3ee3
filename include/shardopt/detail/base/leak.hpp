#pragma once

#include <array>
#include <atomic>
#include <cstddef>
#include <cstdlib>
#include <new>
#include <tuple>
#include <utility>

namespace shardopt::detail {

/// The head of a list of all that was leaked on purpose, so that a leak checker can still reach it.
inline std::atomic<const void*> last_leaked;

/// Keeps what `owners` own until the process ends. It needs no heap, whose lack may be why it is
/// called.
template <class... Owners>
void leak(Owners... owners) {
  struct Entry {
    std::tuple<Owners...> kept;
    const void* next = nullptr;
  };
  alignas(Entry) std::array<std::byte, sizeof(Entry)> never_destroyed;
  void* const on_heap = std::malloc(sizeof(Entry));
  auto* entry =
      new (on_heap != nullptr ? on_heap : never_destroyed.data()) Entry{{std::move(owners)...}};
  if (on_heap != nullptr) entry->next = last_leaked.exchange(on_heap);
}

}  // namespace shardopt::detail
