#pragma once

#include <array>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <string>
#include <type_traits>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/base/require.hpp"

namespace shardopt {

/// The dimensions of a dense, row-major tensor. `{}` is a scalar, and a dimension may be 0.
/// A plain value. The constructors throw UsageError for a negative dimension or one past the
/// limits, and `[]` for an axis that it lacks.
class Shape {
 public:
  static constexpr std::size_t max_dimensions = 8;
  /// Leaves room to count the bytes of any plan in 64 bits.
  static constexpr std::int64_t max_elements = std::int64_t{1} << 48U;

  Shape() = default;

  template <std::integral... Ints>
  Shape(Ints... dimensions) {
    (append(dimensions), ...);
  }

  /// From any container of integers.
  template <class Dimensions>
    requires std::integral<std::remove_cvref_t<decltype(*std::begin(std::declval<Dimensions&>()))>>
  Shape(const Dimensions& dimensions) {
    for (const auto dimension : dimensions) append(dimension);
  }

  /// The number of dimensions.
  [[nodiscard]] std::size_t size() const { return count_; }
  [[nodiscard]] std::int64_t elements() const { return elements_; }
  [[nodiscard]] const std::int64_t* begin() const { return dimensions_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return dimensions_.data() + count_; }

  std::int64_t operator[](std::size_t axis) const {
    if (axis >= count_) detail::fail("axis {} of a shape with {} dimensions", axis, count_);
    return dimensions_[axis];
  }

  bool operator==(const Shape&) const = default;

 private:
  template <std::integral Int>
  void append(Int given) {
    const auto dimension = static_cast<std::int64_t>(given);
    if (count_ == max_dimensions) detail::fail("a shape has at most {} dimensions", max_dimensions);
    if (dimension < 0) detail::fail("dimension {} of a shape is {}", count_, given);
    if (dimension > 0 && elements_ > max_elements / dimension) {
      detail::fail("dimension {} of a shape is {}, which makes more than 2^48 elements", count_,
                   given);
    }
    dimensions_[count_++] = dimension;
    elements_ *= dimension;
  }

  std::array<std::int64_t, max_dimensions> dimensions_{};
  std::size_t count_ = 0;
  std::int64_t elements_ = 1;
};

namespace detail {

inline std::string shape_text(const auto& shape) {
  std::string text;
  for (const std::int64_t dimension : shape) {
    text += (text.empty() ? "" : ", ") + std::to_string(dimension);
  }
  return formatted("[{}]", text);
}

}  // namespace detail

/// As in "[3072, 768]".
inline std::string to_string(const Shape& shape) { return detail::shape_text(shape); }

}  // namespace shardopt
