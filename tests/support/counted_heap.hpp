#pragma once

#include <cstdint>

namespace test {

/// All that this thread has asked of operator new, which counted_heap.cpp replaces for its program.
inline thread_local std::int64_t allocated_bytes = 0;

}  // namespace test
