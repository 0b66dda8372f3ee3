#pragma once

// shardopt._native: the engine as it is, for the package's Python to call. _native.pyi has its
// types.

#include <nanobind/nanobind.h>
#include <nanobind/ndarray.h>
#include <nanobind/stl/filesystem.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/map.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <array>
#include <memory>
#include <shardopt/detail/engine/buffers.hpp>
#include <shardopt/shardopt.hpp>
#include <string>
#include <vector>

namespace binding {

namespace nb = nanobind;
namespace so = shardopt;

/// For each call that may wait.
using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

/// A group, and the device that its optimizers are on.
struct Ranks {
  so::Group group;
  so::Device device{};
  so::Allocator allocator{};
  std::function<std::int64_t()> nccl_bytes = [] { return 0; };
};

struct Optimizer {
  [[nodiscard]] const std::shared_ptr<so::detail::Engine>& untyped_engine() const { return engine; }
  [[nodiscard]] so::ParamId param(std::size_t index) const {
    return engine->model().params().at(index);
  }

  std::shared_ptr<so::detail::Engine> engine;
  /// By group. The groups' schedules read them, so a new rate needs no collective of its own.
  std::shared_ptr<std::vector<double>> rates;
  std::shared_ptr<so::detail::ModuleBuffers> buffers{};
};

/// Throws UsageError unless `name` is one of `choices`.
template <class Choices>
auto named(std::string_view name, const Choices& choices, std::string_view what) {
  std::string known;
  for (const auto choice : choices) {
    if (to_string(choice) == name) return choice;
    known += so::detail::formatted("{}'{}'", known.empty() ? "" : ", ", to_string(choice));
  }
  so::detail::fail("{} is '{}', but must be one of {}", what, name, known);
}

inline so::PolicyChoice precision_named(std::string_view name) {
  for (const so::PolicyChoice& choice : so::all_precisions) {
    if (choice.precision_name() == name) return choice;
  }
  so::detail::fail("the precision is '{}', but must be one of 'fp32', 'fp16', 'bf16', 'bf16-lean'",
                   name);
}

inline so::OffloadKind offload_named(std::string_view name) {
  return named(name, so::all_offloads, "offload");
}

inline so::DType type_named(std::string_view name) {
  using enum so::DType;
  return named(name, std::array{fp32, fp16, bf16, int8, uint8}, "the type");
}

/// What `torch.from_dlpack` takes.
using Tensor = nb::ndarray<nb::array_api>;

/// The tensor keeps `owner` alive.
template <class Owner>
Tensor tensor_over(const void* data, const so::Shape& shape, so::DType type,
                   const so::Device& device, Owner owner) {
  const std::vector<std::size_t> sizes(shape.begin(), shape.end());
  using enum nb::dlpack::dtype_code;
  const auto code = std::array{Float, Float, Bfloat, Int, UInt}[static_cast<std::size_t>(type)];
  const nb::capsule capsule(new Owner(std::move(owner)),
                            [](void* held) noexcept { delete static_cast<Owner*>(held); });
  const bool on_gpu = device.kind() == so::DeviceKind::cuda;
  // NOLINTNEXTLINE(*-const-cast): PyTorch has no constant tensors
  return {const_cast<void*>(data),
          sizes.size(),
          sizes.data(),
          capsule,
          nullptr,
          {static_cast<std::uint8_t>(code), static_cast<std::uint8_t>(8 * size_of(type)), 1},
          on_gpu ? nb::device::cuda::value : nb::device::cpu::value,
          on_gpu ? device.index() : 0};
}

void bind_group(nb::module_& module);
void bind_options(nb::module_& module);
nb::class_<Optimizer> bind_optimizer(nb::module_& module);
void bind_shards(nb::class_<Optimizer>& optimizer);
void bind_checkpoint(nb::module_& module, nb::class_<Optimizer>& optimizer);

}  // namespace binding
