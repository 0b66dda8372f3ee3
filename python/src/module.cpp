#include "module.hpp"

NB_MODULE(_native, module) {  // NOLINT(*-identifier-naming, performance-unnecessary-value-param)
  using namespace binding;
  nb::set_leak_warnings(false);  // Groups last as long as the process.
  // The last one to be added is tried first.
  const nb::exception<so::Error> error(module, "Error", PyExc_RuntimeError);
  const nb::exception<so::UsageError> usage(module, "UsageError", error);
  const nb::exception<so::MemoryError> memory(module, "MemoryError", error);
  const nb::exception<so::DeviceError> device(module, "DeviceError", error);
  const nb::exception<so::GroupError> group(module, "GroupError", error);
  const nb::exception<so::FileError> file(module, "FileError", error);
  const nb::exception<so::DivergenceError> divergence(module, "DivergenceError", error);
  module.attr("version") = so::detail::formatted("{}.{}.{}", SHARDOPT_VERSION_MAJOR,
                                                 SHARDOPT_VERSION_MINOR, SHARDOPT_VERSION_PATCH);

  bind_group(module);
  bind_options(module);
  nb::class_<Optimizer> optimizer = bind_optimizer(module);
  bind_shards(optimizer);
  bind_checkpoint(module, optimizer);
}
