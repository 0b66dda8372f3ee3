#include <shardopt/tensor_view.hpp>

#include "support/checks.hpp"

namespace test {
namespace {

TEST_CASE("a shape takes any integers, alone or in a container") {
  const std::size_t rows = 3;
  const std::int16_t columns = 5;
  const so::Shape shape = {rows, columns, 2U};
  CHECK(shape.elements() == 30);
  CHECK(shape == so::Shape(std::vector<std::size_t>{3, 5, 2}));
  CHECK(to_string(shape) == "[3, 5, 2]");
  CHECK(so::Shape{}.elements() == 1);
  CHECK(so::Shape{0}.elements() == 0);
  CHECK(so::Shape{65536, 65536}.elements() == 4294967296);
}

TEST_CASE("a shape out of range is refused") {
  check_error([] { (void)so::Shape(3, -2); }, {"dimension 1", "-2"});
  check_error([] { (void)so::Shape(SIZE_MAX); }, {"18446744073709551615"});
  check_error([] { (void)so::Shape(1 << 30, 1 << 30); }, {"2^48"});
  check_error([] { (void)so::Shape(1, 1, 1, 1, 1, 1, 1, 1, 1); }, {"at most 8"});
  check_error([] { (void)so::Shape(1, 1)[2]; }, {"axis 2"});
}

TEST_CASE("a view borrows its data") {
  static_assert(std::is_trivially_copyable_v<so::TensorView<float>>);
  static_assert(!std::is_convertible_v<so::TensorView<const float>, so::TensorView<float>>);
  Values data(6);
  const so::TensorView<float> view(data.data(), {2, 3});
  view[4] = 7;
  const so::TensorView<const float> read_only = view;
  CHECK(data[4] == 7);
  CHECK(read_only.data() == data.data());
  CHECK(read_only.size() == 6);
  CHECK(std::vector(view.shape().begin(), view.shape().end()) == std::vector<std::int64_t>{2, 3});
  CHECK(read_only.device().kind() == so::DeviceKind::cpu);
}

TEST_CASE("a model finds its parameters by name and by alias") {
  TwoUnits m;
  m.model.add_alias(m.a, "head");
  CHECK(m.model.find("a") == m.a);
  CHECK(m.model.find("head") == m.a);
  CHECK_FALSE(m.model.find("c"));
  check_error([&] { (void)m.model.param("c"); }, {"no parameter 'c'"});
  CHECK(m.model.name(m.a) == "a");
  CHECK(m.model.params(m.second) == std::vector{m.b});
  CHECK(m.model.elements() == 1400);
  CHECK(so::Model(m.model).name(m.second) == "second");
}

TEST_CASE("a model refuses bad names, settings and ids, and stays as it was") {
  TwoUnits m;
  const TwoUnits other;
  check_error([&] { m.model.add_unit("first"); }, {"'first' already"});
  check_error([&] { m.model.add_param(m.first, "b", {1}); }, {"'b' already"});
  check_error([&] { m.model.add_param(m.first, "", {1}); }, {"empty"});
  check_error([&] { m.model.add_alias(m.a, "b"); }, {"'b' already"});
  check_error([&] { m.model.add_param(m.first, "c", {1}, {.weight_decay = -1}); },
              {"weight_decay of c is -1"});
  check_error([&] { m.model.add_param(m.first, "c", {1}, {.lr_scale = NAN}); },
              {"lr_scale of c is nan"});
  check_error([&] { m.model.add_param(other.first, "c", {1}); }, {"UnitId 0", "another model"});
  check_error([&] { (void)m.model.shape(other.b); }, {"ParamId 1", "another model"});
  check_error([&] { (void)m.model.shape({}); }, {"never assigned"});
  CHECK(m.model.params().size() == 2);
  CHECK(m.model.units().size() == 2);
}

}  // namespace
}  // namespace test
