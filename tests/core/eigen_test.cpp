#include <shardopt/interop/eigen.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("a view maps to a row-major matrix of its first dimension by the rest") {
  Values data = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};
  const so::TensorView<float> view(data.data(), {2, 3, 2});
  CHECK(so::eigen::matrix(view).rows() == 2);
  CHECK(so::eigen::matrix(view)(1, 2) == 8);
  so::eigen::vector(view)(11) = -1;
  CHECK(data[11] == -1);
}

TEST_CASE_TEMPLATE("Eigen reads the 16-bit types", T, so::float16, so::bfloat16) {
  const std::vector<T> data = {T(1.5F), T(-0.25F)};
  const auto map = so::eigen::vector(so::TensorView<const T>(data.data(), {2}));
  CHECK(map.template cast<float>().sum() == 1.25F);
  const so::TensorView<const T> back = so::eigen::view(map);
  CHECK(back.data() == data.data());
}

TEST_CASE("only contiguous data on the CPU has a view") {
  Eigen::Matrix<float, 3, 4, Eigen::RowMajor> matrix;
  CHECK(so::eigen::view(matrix).shape() == so::Shape{3, 4});
  auto columns = matrix.leftCols(2);
  check_error([&] { so::eigen::view(columns); }, {"contiguous"});
  const so::TensorView<float> on_gpu(matrix.data(), {12},
                                     {so::DeviceKind::cuda, 0, nullptr, nullptr});
  check_error([&] { so::eigen::vector(on_gpu); }, {"cuda:0"});
}

}  // namespace
}  // namespace test
