// One shard past 2^31 elements. It is zero but for a few probes, which folded_heap.cpp gives room.

#include <fstream>
#include <shardopt/checkpoint.hpp>
#include <shardopt/shardopt.hpp>

#include "support/checkpoints.hpp"

namespace test {
namespace {

using Optimizer = so::Optimizer<so::Stage3, so::Bf16>;

constexpr std::int64_t edge = std::int64_t{1} << 31U;
constexpr std::int64_t size = edge + 5;
/// Probe i starts with the weight i + 1, and always has that gradient.
constexpr std::array<std::int64_t, 6> probes = {0, edge / 2, edge - 1, edge, edge + 1, size - 1};

Values probes_after(int steps) {
  Values values;
  for (std::size_t i = 0; i < probes.size(); ++i)
    values.push_back(static_cast<float>(i + 1) - (0.25F * static_cast<float>(steps)));
  return values;
}

struct Vast {
  /// From a sparse file, which takes no room on the disk.
  void load(Optimizer& opt) const {
    const std::string header = safetensors_bytes(
        fmt::format(R"({{"vast":{{"dtype":"BF16","shape":[{}],"data_offsets":[0,{}]}}}})", size,
                    2 * size),
        "");
    std::ofstream out(file, std::ios::binary);
    out << header;
    for (std::size_t i = 0; i < probes.size(); ++i) {
      out.seekp(std::ssize(header) + (2 * probes.at(i)));
      out << raw_tensor({probes_after(0)[i]}, {}, so::DType::bf16).bytes;
    }
    out.close();
    so::load_weights(opt, file);
  }

  void step(Optimizer& opt) const {
    auto lease = opt.backward(unit);
    for (std::size_t i = 0; i < probes.size(); ++i)
      lease.grad(param)[probes.at(i)] = so::bfloat16(probes_after(0)[i]);
    lease.end();
    CHECK(opt.step().grad_norm == std::sqrt(1.0 + 4 + 9 + 16 + 25 + 36));
  }

  Values weights(Optimizer& opt) const {
    const auto lease = opt.forward(unit);
    Values values;
    for (const std::int64_t index : probes)
      values.push_back(static_cast<float>(lease.weight(param)[index]));
    CHECK(static_cast<float>(lease.weight(param)[edge + 2]) == 0);
    return values;
  }

  [[nodiscard]] Values exported() const {
    std::ifstream in(file, std::ios::binary);
    std::int64_t header = 0;
    in.read(reinterpret_cast<char*>(&header), sizeof header);
    Values values;
    for (const std::int64_t index : probes) {
      so::bfloat16 value{};
      in.seekg(8 + header + (2 * index)).read(reinterpret_cast<char*>(&value), sizeof value);
      values.push_back(static_cast<float>(value));
    }
    return values;
  }

  so::Model model;
  so::UnitId unit = model.add_unit("unit");
  so::ParamId param = model.add_param(unit, "vast", {size});
  so::Options options{.adam = {.lr = 0.25, .weight_decay = 0}};
  ScratchFolder folder;
  fs::path file = folder / "model.safetensors";
};

TEST_CASE("a tensor past 2^31 elements loads, and is updated at both ends and at the boundary") {
  const Vast m;
  so::run_ranks(1, [&](so::Group& group) {
    Optimizer opt(group, m.model, m.options);
    m.load(opt);
    CHECK(m.weights(opt) == probes_after(0));
    m.step(opt);
    CHECK(m.weights(opt) == probes_after(1));
  });
}

TEST_CASE("and it is saved, resumed and exported, in 31 GB of disk" * doctest::skip(!full_run())) {
  const Vast m;
  so::run_ranks(1, [&](so::Group& group) {
    {
      Optimizer opt(group, m.model, m.options);
      m.load(opt);
      m.step(opt);
      so::save(opt, m.folder / "run");
    }
    Optimizer opt(group, m.model, m.options);
    so::resume(opt, m.folder / "run");
    CHECK(m.weights(opt) == probes_after(1));
    m.step(opt);  // Without its moments, it would move 0.74 times as far.
    so::export_weights(opt, m.file, {.dtype = so::DType::bf16});
    CHECK(m.exported() == probes_after(2));
  });
}

}  // namespace
}  // namespace test
