#pragma once

#include <algorithm>
#include <cmath>
#include <numbers>
#include <random>
#include <vector>

namespace spirals {

inline constexpr int arms = 3;
inline constexpr int batch_rows = 32;

/// Noisy points on three spiral arms, each with its arm as a one-hot target.
struct Batch {
  explicit Batch(std::mt19937& random) {
    std::uniform_real_distribution<float> along(0.15F, 1);
    std::normal_distribution<float> noise(0, 0.15F);
    for (int row = 0; row < batch_rows; ++row) {
      const auto arm = static_cast<int>(random() % arms);
      const float radius = along(random);
      const float angle = (2 * std::numbers::pi_v<float> * static_cast<float>(arm) / arms) +
                          (5 * radius) + noise(random);
      points.insert(points.end(), {2 * radius * std::cos(angle), 2 * radius * std::sin(angle)});
      for (int output = 0; output < arms; ++output) targets.push_back(output == arm ? 1 : 0);
    }
  }

  /// The share of the points whose largest output is their arm's.
  [[nodiscard]] double accuracy(const std::vector<float>& outputs) const {
    double right = 0;
    for (auto row = outputs.begin(); row != outputs.end(); row += arms) {
      right +=
          targets[static_cast<std::size_t>(std::max_element(row, row + arms) - outputs.begin())];
    }
    return right / batch_rows;
  }

  std::vector<float> points;
  std::vector<float> targets;
};

}  // namespace spirals
