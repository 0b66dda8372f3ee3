// Each macro selects one misuse. With none, the file must compile.

#include <shardopt/shardopt.hpp>

namespace so = shardopt;

namespace {

[[maybe_unused]] void misuse(so::Group& group, const so::Model& model, so::UnitId unit,
                             so::ParamId param) {
#if defined(OFFLOAD_ALL_BELOW_STAGE_3)
  so::Optimizer<so::Stage2, so::Bf16, so::CpuOffloadAll> opt(group, model);
#elif defined(POLICIES_OUT_OF_ORDER)
  so::Optimizer<so::Stage2, so::CpuOffload, so::Bf16> opt(group, model);
#else
  so::Optimizer<so::Stage2, so::Bf16, so::CpuOffload> opt(group, model);
#endif
  const auto lease = opt.backward(unit);
  lease.grad(param)[0] = lease.weight(param)[0];
#if defined(WEIGHT_OF_A_TEMPORARY)
  (void)opt.forward(unit).weight(param);
#elif defined(GRAD_OF_A_TEMPORARY)
  (void)opt.backward(unit).grad(param, so::overwrite);
#elif defined(WRITE_TO_A_WEIGHT)
  lease.weight(param)[0] = so::bfloat16(1);
#endif
}

}  // namespace
