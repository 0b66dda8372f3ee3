#include "support/checkpoints.hpp"
#include "support/checks.hpp"

namespace test {
namespace {

/// One rank's part of three tensors of one shape, each cut along another dimension.
struct SlicedPart {
  static constexpr std::array<std::int64_t, 3> whole = {5, 37, 11};

  SlicedPart(so::Group& world, int parts, const Policies& policies)
      : part(world.rank() % parts), data(world.split(part, world.rank())) {
    const so::UnitId unit = model.add_unit("unit");
    for (std::size_t axis = 0; axis < whole.size(); ++axis) {
      std::array shape = whole;
      const std::int64_t first = whole[axis] * part / parts;
      shape[axis] = (whole[axis] * (part + 1) / parts) - first;
      model.add_param(
          unit, std::to_string(axis), shape,
          {.slice = parts > 1 ? std::optional(so::Slice{axis, first, whole[axis]}) : std::nullopt});
      indices.emplace_back();
      for (std::int64_t index = 0; index < whole[0] * whole[1] * whole[2]; ++index) {
        const std::array at = {index / whole[2] / whole[1], index / whole[2] % whole[1],
                               index % whole[2]};
        if (at[axis] >= first && at[axis] < first + shape[axis])
          indices.back().push_back(static_cast<float>(index));
      }
    }
    so::Options options = revealing_options();
    options.ema.decay = 0.5;
    options.adam.lr = 0;
    options.model_parallel = world.split(world.rank() / parts, world.rank());
    opt = make_optimizer(policies, data, model, options);
  }

  /// Afterwards each weight, its average and its first moment are its index in the whole tensor.
  void train() const {
    for (const so::ParamId param : model.params()) opt->set_weight(param, indices[param.index()]);
    {
      const auto lease = opt->backward(model.units().front());
      for (const so::ParamId param : model.params())
        lease->write_grad(param, indices[param.index()]);
    }
    opt->step();
  }

  void check_weights() const {
    for (const so::ParamId param : model.params())
      CHECK(opt->master_weight(param) == indices[param.index()]);
  }

  int part;
  so::Group data;
  so::Model model;
  std::vector<Values> indices;
  std::unique_ptr<TestOptimizer> opt;
};

TEST_CASE("slices resume on any number of parts, and whole tensors do in slices") {
  const std::array<std::pair<int, int>, 4> grids = {{{4, 2}, {3, 3}, {2, 1}, {4, 4}}};
  for (const auto& [ranks, parts] : grids) {
    const ScratchFolder run;
    run_ranks(ranks, [&, count = parts](so::Group& world) {
      const SlicedPart mine(world, count, {3});
      mine.train();
      save(*mine.opt, run);
    });
    for (const auto& [other_ranks, other_parts] : grids) {
      run_ranks(other_ranks, [&, count = other_parts](so::Group& world) {
        const SlicedPart mine(world, count, {count % 4});
        load_weights(*mine.opt, run);
        mine.check_weights();
        mine.opt->set_all(0);
        CHECK(resume(*mine.opt, run).value().step == 1);
        mine.check_weights();
        for (const so::ParamId param : mine.model.params()) {
          CHECK(last_gradient(*mine.opt, param) == mine.indices[param.index()]);
          CHECK(mine.opt->ema_weight(param) == mine.indices[param.index()]);
        }
        save(*mine.opt, run);  // The next grid resumes from this one's.
      });
    }
  }
}

TEST_CASE("8-bit moments resume in the same slices, and are refused in others") {
  const ScratchFolder run;
  const Policies coded{2, so::DType::fp16, Offload::none, true};
  std::array<std::vector<Values>, 2> saved;
  run_ranks(4, [&](so::Group& world) {
    const SlicedPart mine(world, 2, coded);
    mine.train();
    save(*mine.opt, run);
    const std::vector<Values> state = whole_state(*mine.opt);
    if (mine.data.rank() == 0) saved.at(static_cast<std::size_t>(mine.part)) = state;
  });
  run_ranks(2, [&](so::Group& world) {
    const SlicedPart same(world, 2, coded);
    resume(*same.opt, run);
    CHECK(whole_state(*same.opt) == saved.at(static_cast<std::size_t>(same.part)));
    const SlicedPart joined(world, 1, coded);
    check_error<so::FileError>([&] { resume(*joined.opt, run); }, {"'1' has 8-bit moments"});
  });
}

TEST_CASE("what would take a slice for a whole tensor is refused") {
  so::Model model;
  model.add_param(model.add_unit("unit"), "a", {2, 3}, {.slice = so::Slice{0, 2, 4}});
  run_ranks(1, [&](so::Group& group) {
    so::Options options;
    const auto opt = make_optimizer({1}, group, model, options);
    opt->set_all(1);
    const ScratchFolder folder;
    check_error([&] { export_weights(*opt, folder / "a.safetensors"); }, {"'a' is a slice"});
    options.groups[""].rule = so::Muon();
    check_error([&] { make_optimizer({1}, group, model, options); }, {"'a' is a slice"});
  });
}

TEST_CASE("a slice must fit its shape") {
  so::Model model;
  const so::UnitId unit = model.add_unit("unit");
  for (const so::Slice slice : {so::Slice{2, 0, 9}, so::Slice{1, 7, 9}, so::Slice{0, -1, 9}})
    check_error([&] { model.add_param(unit, "a", {2, 3}, {.slice = slice}); }, {"does not fit"});
}

}  // namespace
}  // namespace test
