// All that a LibTorch without CUDA can run of the CUDA branch.

#include <shardopt/interop/libtorch_cuda.hpp>

#include "libtorch/checks.hpp"

namespace test {
namespace {

TEST_CASE("a LibTorch device becomes ours, or is refused by name") {
  CHECK(so::libtorch::device(torch::kCPU) == so::Device());
  check_error([] { so::libtorch::device(torch::kMeta); }, {"cannot run on meta"});
  if (!at::hasCUDA())
    check_error<so::DeviceError>([] { so::libtorch::device(torch::kCUDA); }, {"without CUDA"});
}

}  // namespace
}  // namespace test
