#pragma once

// From the tree of modules to units and parameters.

#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/instancenorm.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/libtorch/tensors.hpp"

namespace shardopt::detail::libtorch {

using Module = torch::nn::Module;

/// From a module, or any kind of pointer to one.
template <class Given>
auto& module_of(Given&& given) {
  if constexpr (std::derived_from<std::remove_cvref_t<Given>, Module>) {
    return given;
  } else {
    return *given;
  }
}

inline constexpr std::string_view root_name = "(root)";

struct NamedModule {
  std::string name;
  const Module* module = nullptr;
  /// From the root down to this module.
  std::vector<const Module*> lineage{};

  [[nodiscard]] std::string name_of(const std::string& member) const {
    return lineage.size() == 1 ? member : name + "." + member;
  }
};

/// Parents before children. A module that is registered twice is listed twice.
inline std::vector<NamedModule> list_modules(const Module& root) {
  std::vector<NamedModule> listed;
  std::vector<NamedModule> waiting{{std::string(root_name), &root, {&root}}};
  while (!waiting.empty()) {
    const NamedModule& parent = listed.emplace_back(waiting.back());
    waiting.pop_back();
    const auto children = parent.module->named_children();
    for (std::size_t index = children.size(); index-- > 0;) {
      const Module* child = children[index].value().get();
      waiting.push_back({parent.name_of(children[index].key()), child, parent.lineage});
      waiting.back().lineage.push_back(child);
    }
  }
  return listed;
}

struct NamedParam {
  /// Several if they were tied with `set_data`.
  std::vector<torch::Tensor> tensors;
  /// Several if it is tied in any way.
  std::vector<std::string> names;
  /// The modules that enclose it under all its names, from the root down.
  std::vector<const Module*> lineage;

  [[nodiscard]] const torch::Tensor& tensor() const { return tensors.front(); }
  [[nodiscard]] const std::string& name() const { return names.front(); }
};

/// Tensors that show the same memory in the same way are one parameter.
inline std::vector<NamedParam> list_params(const std::vector<NamedModule>& modules) {
  std::vector<NamedParam> params;
  std::map<std::pair<const void*, std::int64_t>, std::size_t> by_start;
  for (const NamedModule& owner : modules) {
    for (const auto& member : owner.module->named_parameters(false)) {
      const torch::Tensor& tensor = member.value();
      const std::string name = owner.name_of(member.key());
      if (!(tensor.is_floating_point() || is_quantized(tensor)) ||
          tensor.layout() != torch::kStrided)
        fail("'{}' is no dense tensor of floats or 8-bit integers. Register it as a buffer", name);
      const auto [found, is_new] =
          by_start.emplace(std::pair(storage_of(tensor), tensor.storage_offset()), params.size());
      if (is_new) params.push_back({{tensor}, {}, owner.lineage});
      NamedParam& param = params[found->second];
      param.names.push_back(name);
      if (tensor.sizes() != param.tensor().sizes() ||
          tensor.strides() != param.tensor().strides()) {
        fail(
            "'{}' and '{}' share memory, but not their shape. Register one, and make the view in "
            "forward",
            param.name(), name);
      }
      if (std::ranges::none_of(param.tensors,
                               [&](const torch::Tensor& known) { return known.is_same(tensor); }))
        param.tensors.push_back(tensor);
      std::erase_if(param.lineage, [&](const Module* module) {
        return std::ranges::find(owner.lineage, module) == owner.lineage.end();
      });
    }
  }
  return params;
}

/// Its kernel takes weights and running statistics of one type, and 16 bits would stall those.
inline bool keeps_statistics(const Module& module) {
  using namespace torch::nn;
  return module.as<BatchNorm1d>() != nullptr || module.as<BatchNorm2d>() != nullptr ||
         module.as<BatchNorm3d>() != nullptr || module.as<InstanceNorm1d>() != nullptr ||
         module.as<InstanceNorm2d>() != nullptr || module.as<InstanceNorm3d>() != nullptr;
}

/// Any other tensor over a parameter's memory would keep showing the initial values.
inline void require_no_other_views(const std::vector<NamedParam>& params) {
  std::map<const void*, std::size_t> users;
  for (const NamedParam& param : params) users[storage_of(param.tensor())] += param.tensors.size();
  for (const NamedParam& param : params) {
    if (param.tensor().storage().use_count() == users[storage_of(param.tensor())]) continue;
    fail(
        "'{}' shares its memory with a tensor that would go stale: a view, a detached copy, or one "
        "that a graph has saved. Clone that, drop it, or make it in forward",
        param.name());
  }
}

/// Compares the parts between dots. A `*` stands for any one part.
inline bool matches(std::string_view pattern, std::string_view name) {
  for (;;) {
    const std::string_view wanted = pattern.substr(0, pattern.find('.'));
    const std::string_view part = name.substr(0, name.find('.'));
    if (wanted != "*" && wanted != part) return false;
    if (wanted == pattern || part == name) return wanted == pattern && part == name;
    pattern.remove_prefix(wanted.size() + 1);
    name.remove_prefix(part.size() + 1);
  }
}

}  // namespace shardopt::detail::libtorch
