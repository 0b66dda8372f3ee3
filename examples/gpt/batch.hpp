#pragma once

#include <vector>

namespace gpt {

/// Sequences of `length` tokens, end to end. There may be none.
struct Batch {
  int length = 0;
  std::vector<int> inputs{};
  std::vector<int> targets{};

  [[nodiscard]] int sequences() const { return static_cast<int>(inputs.size()) / length; }
};

}  // namespace gpt
