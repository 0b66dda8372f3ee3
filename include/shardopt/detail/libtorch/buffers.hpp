#pragma once

#include <torch/nn/module.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/engine/buffers.hpp"
#include "shardopt/detail/libtorch/tensors.hpp"

namespace shardopt::detail::libtorch {

class Buffers final : public ModuleBuffers {
 public:
  explicit Buffers(const torch::nn::Module& module) : module_(module) {}

  /// Each keeps its type.
  void move_to(torch::Device device) {
    const auto buffers = module_.named_buffers();
    for (const auto& buffer : buffers) origins_.emplace(buffer.key(), buffer->device());
    for (const auto& buffer : buffers) buffer->set_data(buffer->to(device));
  }

  void move_back() const {
    for (const auto& buffer : module_.named_buffers()) {
      if (const auto found = origins_.find(buffer.key()); found != origins_.end())
        buffer->set_data(buffer->to(found->second));
    }
  }

  [[nodiscard]] BufferMap read() const override {
    BufferMap all;
    for (const auto& buffer : module_.named_buffers()) {
      torch::Tensor dense = buffer->detach().resolve_conj();
      if (dense.is_complex()) dense = at::view_as_real(dense);
      // The same for every precision, so that any can resume.
      const bool as_float = buffer->is_floating_point() && dense.scalar_type() != torch::kFloat64;
      dense = on_host(dense, as_float ? torch::kFloat32 : dense.scalar_type());
      const auto* type = std::ranges::find(types, dense.scalar_type(), &Type::second);
      if (type == types.end()) {
        fail("the buffer '{}' is {}, which cannot be saved", buffer.key(),
             c10::toString(dense.scalar_type()));
      }
      Buffer& copy = all[buffer.key()] = {std::string(type->first), dense.sizes().vec()};
      if (dense.numel() > 0)
        copy.bytes.assign(static_cast<const char*>(dense.const_data_ptr()), dense.nbytes());
    }
    return all;
  }

  void write(const BufferMap& buffers) override {
    for (const auto& buffer : module_.named_buffers()) {
      const auto found = buffers.find(buffer.key());
      if (found == buffers.end() || buffer->numel() == 0) continue;
      const Buffer& given = found->second;
      torch::Tensor dense = torch::empty(given.shape, type_named(given.dtype));
      std::memcpy(dense.data_ptr(), given.bytes.data(), dense.nbytes());
      if (buffer->is_complex()) dense = at::view_as_complex(dense.to(torch::kFloat64));
      buffer->set_data(dense.to(buffer->options()));  // An expanded buffer cannot be copied into.
    }
  }

  static torch::ScalarType type_named(std::string_view dtype) {
    return std::ranges::find(types, dtype, &Type::first)->second;
  }

 private:
  using Type = std::pair<std::string_view, torch::ScalarType>;

  static constexpr std::array<Type, 15> types = {{{"F32", torch::kFloat32},
                                                  {"F64", torch::kFloat64},
                                                  {"F16", torch::kFloat16},
                                                  {"BF16", torch::kBFloat16},
                                                  {"I64", torch::kInt64},
                                                  {"I32", torch::kInt32},
                                                  {"I16", torch::kInt16},
                                                  {"I8", torch::kInt8},
                                                  {"U64", torch::kUInt64},
                                                  {"U32", torch::kUInt32},
                                                  {"U16", torch::kUInt16},
                                                  {"U8", torch::kUInt8},
                                                  {"BOOL", torch::kBool},
                                                  {"F8_E4M3", torch::kFloat8_e4m3fn},
                                                  {"F8_E5M2", torch::kFloat8_e5m2}}};

  const torch::nn::Module& module_;
  std::map<std::string, torch::Device> origins_;
};

}  // namespace shardopt::detail::libtorch
