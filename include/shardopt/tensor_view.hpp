#pragma once

#include <concepts>
#include <cstdint>
#include <type_traits>

#include "shardopt/device.hpp"
#include "shardopt/shape.hpp"

namespace shardopt {

/// A pointer, a shape and a device: dense, row-major and trivially copyable. Owns nothing.
/// Every member is local, and none throws.
template <class T>
class TensorView {
 public:
  using element_type = T;
  using value_type = std::remove_const_t<T>;

  TensorView() : shape_(0) {}
  TensorView(T* data, const Shape& shape, const Device& device = {})
      : data_(data), shape_(shape), device_(device) {}

  /// Adds const.
  template <class Mutable>
    requires std::same_as<T, const Mutable> && (!std::is_const_v<Mutable>)
  TensorView(const TensorView<Mutable>& other)
      : TensorView(other.data(), other.shape(), other.device()) {}

  [[nodiscard]] T* data() const { return data_; }
  /// The number of elements.
  [[nodiscard]] std::int64_t size() const { return shape_.elements(); }
  [[nodiscard]] const Shape& shape() const& { return shape_; }
  [[nodiscard]] Shape shape() const&& { return shape_; }
  [[nodiscard]] Device device() const { return device_; }

  // Unchecked access, for views on the CPU.
  [[nodiscard]] T* begin() const { return data_; }
  [[nodiscard]] T* end() const { return data_ + size(); }
  T& operator[](std::int64_t index) const { return data_[index]; }

 private:
  T* data_ = nullptr;
  Shape shape_;
  Device device_;
};

}  // namespace shardopt
