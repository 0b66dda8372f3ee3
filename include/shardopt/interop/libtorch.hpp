#pragma once

// Shards a torch::nn::Module. Link shardopt::libtorch. docs/libtorch.md shows how.

#include <torch/nn/module.h>

#include <algorithm>
#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/libtorch/binding.hpp"
#include "shardopt/detail/libtorch/module_tree.hpp"
#include "shardopt/detail/libtorch/scopes.hpp"
#include "shardopt/model.hpp"
#include "shardopt/snapshot.hpp"

namespace shardopt::detail::libtorch {

/// With what follows from a parameter's tensors, and from the module that owns it.
inline ParamOptions completed(ParamOptions own, const std::vector<torch::Tensor>& tensors,
                              const Module& owner) {
  const torch::Tensor& tensor = tensors.front();
  own.frozen = own.frozen || std::ranges::none_of(tensors, &torch::Tensor::requires_grad);
  own.keeps_master = own.keeps_master || (own.frozen && tensor.element_size() > 2);
  if (is_quantized(tensor))
    own.type = tensor.scalar_type() == torch::kInt8 ? DType::int8 : DType::uint8;
  if (!own.type && keeps_statistics(owner)) own.type = DType::fp32;
  return own;
}

}  // namespace shardopt::detail::libtorch

namespace shardopt::libtorch {

struct DescribeOptions {
  /// The modules that become units, by name. In "blocks.*", the star is any one part of a name.
  std::vector<std::string> units{};
  /// A parameter's own settings. One that requires no gradient is frozen in any case.
  std::function<ParamOptions(const std::string& name, const torch::Tensor& param)> param_options{};
};

/// Local. The Model of a module. A parameter goes to the innermost unit that encloses it under all
/// its names, and the module itself is the outermost unit, "(root)". Those of BatchNorm and
/// InstanceNorm stay fp32, 8-bit integers keep their type, and frozen ones keep their masters.
/// Throws UsageError for a pattern that matches nothing, or a parameter that cannot be sharded.
inline Model describe(const torch::nn::Module& module, const DescribeOptions& options = {}) {
  namespace lt = detail::libtorch;
  const std::vector<lt::NamedModule> modules = lt::list_modules(module);
  std::set<const lt::Module*> chosen{&module};
  for (const std::string& pattern : options.units) {
    bool matched = false;
    for (const lt::NamedModule& named : modules) {
      if (named.module == &module || !lt::matches(pattern, named.name)) continue;
      chosen.insert(named.module);
      matched = true;
    }
    if (!matched) detail::fail("describe: no module has a name like '{}'", pattern);
  }

  Model model;
  std::map<const lt::Module*, UnitId> units;
  for (const lt::NamedModule& named : modules) {
    if (chosen.erase(named.module) > 0) units[named.module] = model.add_unit(named.name);
  }
  const std::vector<lt::NamedParam> params = lt::list_params(modules);
  for (const auto& [tensors, names, lineage] : params) {
    const torch::Tensor& tensor = tensors.front();
    const auto innermost =
        std::find_if(lineage.rbegin(), lineage.rend(),
                     [&](const lt::Module* each) { return units.contains(each); });
    const ParamOptions own = lt::completed(
        options.param_options ? options.param_options(names.front(), tensor) : ParamOptions(),
        tensors, *lineage.back());
    const ParamId id = model.add_param(units[*innermost], names.front(), tensor.sizes(), own);
    for (auto alias = names.begin() + 1; alias != names.end(); ++alias) model.add_alias(id, *alias);
  }
  return model;
}

/// Runs `body` while the module's unit has its weights, and returns its result. Collective at stage
/// 3 and, since `backward` visits the same units, at stage 2 while gradients are enabled. For a
/// module that is no unit, or is not sharded, it only runs `body`. Throws as `Optimizer::forward`.
template <class Body>
auto within(const torch::nn::Module& module, Body&& body) {
  return detail::libtorch::during(detail::libtorch::ForwardScope(module), std::forward<Body>(body));
}

/// As `within`, for the module's `forward(args...)`. `module` may also be a holder or a pointer.
template <class AnyKindOfModule, class... Args>
auto call(AnyKindOfModule&& module, Args&&... args) {
  auto& itself = detail::libtorch::module_of(module);
  return within(itself, [&] { return itself.forward(std::forward<Args>(args)...); });
}

class ShardedModule;

struct BackwardOptions {
  /// Keeps all forward passes since the last backward one, for another loss.
  bool retain_graph = false;
  /// Other sharded modules that the loss has passed through, such as a discriminator. Their weights
  /// get no gradient from it. They are borrowed for the call.
  std::vector<ShardedModule*> through{};
  /// Promises that this is the step's last backward pass. At stages 0 and 1 each unit's reduction
  /// then starts during it, so all ranks must give it, and must have entered the same units.
  bool last = false;
};

/// Moves a module's parameters into an optimizer. From then on a parameter has values only within
/// its unit, and LibTorch throws an error with its name if it is read elsewhere. The optimizer and
/// the module must outlive this, and stay where they are. Movable. Its end is local, and leaves the
/// parameters unreadable unless `restore_module` came first. Members throw as the optimizer's do.
class ShardedModule {
 public:
  /// Collective. Every rank gives a module of its own, which the optimizer's model describes. Rank
  /// 0's weights and buffers win. All move to the optimizer's device, and weights take the types
  /// that its model gives them. Checkpoints and weight files now carry the buffers too.
  /// Throws UsageError on all ranks if a module does not fit, or weights have been set before.
  template <detail::HasEngine Optimizer>
  ShardedModule(Optimizer& optimizer, torch::nn::Module& module)
      : binding_(std::make_unique<detail::libtorch::Binding>(optimizer.untyped_engine(), module)) {}

  /// Local. The type and device that the module's inputs need.
  [[nodiscard]] torch::TensorOptions tensor_options() const { return binding().tensor_options(); }

  /// In place of `loss.backward()`. It applies the loss scale, and goes back through every unit
  /// that has run with gradients enabled since the last such call. Collective from stage 2 on; a
  /// rank with no loss passes `{}`.
  void backward(const torch::Tensor& loss, const BackwardOptions& options = {}) {
    std::vector<detail::libtorch::Binding*> others;
    for (const ShardedModule* other : options.through) {
      if (other == nullptr) detail::fail("backward: a module in `through` is null");
      others.push_back(&other->binding());
    }
    binding().backward(loss, options.retain_graph, options.last, others);
  }

  /// Collective. In place of `torch::nn::utils::clip_grad_norm_`, for a loop that needs the norm
  /// before its step. Otherwise `max_grad_norm` is faster. Throws as `reduce_gradients`.
  double clip_grad_norm(double max_norm) { return binding().clip_grad_norm(max_norm); }

  /// Runs `body` with no gradients, while units show the moving average. Every unit that it enters
  /// is collective.
  template <class Body>
  auto with_ema(Body&& body) {
    return detail::libtorch::during(detail::libtorch::EmaScope(binding()),
                                    std::forward<Body>(body));
  }

  /// Local. Runs `body` with no gradients, while the whole module shows the optimizer's snapshot.
  template <class T, class Body>
  auto with_snapshot(const Snapshot<T>& snapshot, Body&& body) {
    return detail::libtorch::during(detail::libtorch::SnapshotScope(binding(), snapshot),
                                    std::forward<Body>(body));
  }

  /// Collective. Gives every rank's module the whole master weights, in the types and on the
  /// devices that it had. It is then an ordinary module, and this object has no further use.
  void restore_module() {
    binding().fill_module();
    binding_.reset();
  }

 private:
  [[nodiscard]] detail::libtorch::Binding& binding() const {
    if (!binding_) detail::fail("this ShardedModule was moved from, or has restored its module");
    return *binding_;
  }

  std::unique_ptr<detail::libtorch::Binding> binding_;
};

}  // namespace shardopt::libtorch
