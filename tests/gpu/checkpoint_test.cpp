#include "support/alone_checks.hpp"
#include "support/cuda_device.hpp"

namespace test {
namespace {

TEST_CASE("checkpoints pass between GPUs and the CPU") {
  const Machine gpu = cuda_machine("one GPU", 1);
  for (const Policies& policies :
       {Policies{1, so::DType::bf16}, Policies{3, so::DType::fp16, Offload::cpu_all}}) {
    const Job on_gpu{2, policies, {}, gpu};
    check_resumes(standard_script(2, 3), policies.stage == 1 ? 1 : 2, on_gpu, {on_gpu, {3, {2}}});
    check_resumes(standard_script(1, 1), 1, {3, {2}}, {on_gpu});
  }
}

TEST_CASE("a rank on a GPU acts alone") {
  for (const Policies& policies :
       {Policies{1, so::DType::bf16}, Policies{3, so::DType::fp16, Offload::cpu_all}}) {
    const ScratchFolder folder;
    train({2, policies, {}, cuda_machine("one GPU", 1)}, model_for_one_rank(),
          [&](TestOptimizer& opt, so::Group& group) {
            check_acts_alone(opt, group, 1, folder, [] {});
          });
  }
}

}  // namespace
}  // namespace test
