#include "shapes.hpp"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <random>

namespace diffusion {
namespace {

constexpr std::array<std::array<float, 3>, colours.size()> paints = {
    {{1, 0.15F, 0.15F}, {0.1F, 0.85F, 0.2F}, {0.2F, 0.4F, 1}, {1, 0.9F, 0.1F}}};

/// From the edge of a shape around the origin, and negative inside it.
float distance(std::string_view shape, float x, float y, float radius) {
  const float far = std::max(std::abs(x), std::abs(y));
  const float near = std::min(std::abs(x), std::abs(y));
  if (shape == "circle") return std::hypot(x, y) - radius;
  if (shape == "square") return far - (0.85F * radius);
  if (shape == "cross") return std::max(far - radius, near - (0.3F * radius));
  return std::max(y - (0.8F * radius), (0.866F * std::abs(x)) - (0.5F * (y + radius)));
}

}  // namespace

Drawings draw(std::uint64_t seed, std::int64_t first, std::int64_t end, bool outlines) {
  Drawings drawings;
  for (std::int64_t image = first; image < end; ++image) {
    std::mt19937_64 random((seed << 40U) + static_cast<std::uint64_t>(image));
    const auto between = [&](float low, float high) {
      return std::uniform_real_distribution(low, high)(random);
    };
    const std::size_t colour = random() % colours.size();
    const std::size_t shape = random() % shapes.size();
    const float radius = between(9, 12);
    const float centre_x = between(12.5F, 18.5F);
    const float centre_y = between(12.5F, 18.5F);
    for (const float paint : paints[colour]) {
      for (int y = 0; y < side; ++y) {
        for (int x = 0; x < side; ++x) {
          const float edge = distance(shapes[shape], static_cast<float>(x) - centre_x,
                                      static_cast<float>(y) - centre_y, radius);
          const float cover =
              std::clamp(0.5F - (outlines ? std::abs(edge + 1) - 1 : edge), 0.0F, 1.0F);
          drawings.pixels.push_back((2 * cover * paint) - 1);
        }
      }
    }
    const bool captioned = random() % 10 != 0;
    drawings.words.push_back(captioned ? static_cast<std::int64_t>(colour) : blank);
    drawings.words.push_back(captioned ? first_shape + static_cast<std::int64_t>(shape) : blank);
  }
  return drawings;
}

}  // namespace diffusion
