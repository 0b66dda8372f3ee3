#include <shardopt/detail/engine/state_dict.hpp>

#include "module.hpp"

namespace binding {
namespace {

using HostFloats = nb::ndarray<float, nb::c_contig, nb::device::cpu>;

/// Its elements unless they are no plain array, the first, their number, and whether they are all.
auto shard_of(const Optimizer& self, std::size_t param, std::string_view slot) {
  const so::Shard own = self.engine->locate(self.param(param), slot);
  // A view of the gradient sums may outlast `release_gradient_memory`.
  const std::pair owner(self.engine, slot == so::slot::gradient
                                         ? self.engine->state_dict().context.sums_memory()
                                         : nullptr);
  std::optional<Tensor> view;
  if (own.data != nullptr)
    view = tensor_over(own.data, so::Shape(own.size), own.type, own.device, owner);
  return std::tuple(view, own.first, own.size, own.is_replicated);
}

/// The elements of each shard.
std::vector<std::int64_t> shard_sizes(const Optimizer& self, std::size_t param) {
  const so::detail::Layout& layout = self.engine->state_dict().context.layout;
  std::vector<std::int64_t> sizes;
  sizes.reserve(static_cast<std::size_t>(layout.shards));
  for (int shard = 0; shard < layout.shards; ++shard)
    sizes.push_back(layout.piece(self.param(param).index(), shard).size());
  return sizes;
}

}  // namespace

void bind_shards(nb::class_<Optimizer>& optimizer) {
  optimizer.def("shard", shard_of)
      .def("shard_sizes", shard_sizes)
      .def("owner_of", [](const Optimizer& self,
                          int shard) { return self.engine->state_dict().context.owner_of(shard); })
      .def(
          "reduce_gradients", [](Optimizer& self) { return self.engine->reduce_gradients(); },
          WithoutGil())
      .def("set_has_gradient",
           [](Optimizer& self, std::size_t param, bool has) {
             self.engine->set_has_gradient(self.param(param), has);
           })
      .def(
          "read_shard",
          [](const Optimizer& self, std::size_t param, std::string_view slot,
             const HostFloats& values) {
            self.engine->read_shard(self.param(param), slot, {values.data(), values.size()});
          },
          WithoutGil())
      .def(
          "write_shard",
          [](Optimizer& self, std::size_t param, std::string_view slot, const HostFloats& values) {
            self.engine->write_shard(self.param(param), slot, {values.data(), values.size()});
          },
          WithoutGil())
      .def(
          "publish",
          [](Optimizer& self, const std::vector<std::size_t>& params) {
            std::vector<so::ParamId> written;
            written.reserve(params.size());
            for (const std::size_t param : params) written.push_back(self.param(param));
            self.engine->publish(written);
          },
          WithoutGil());
}

}  // namespace binding
