#include <hwy/targets.h>

#include <cfenv>
#include <cstring>
#include <shardopt/detail/device/cpu/cpu_context.hpp>
#include <shardopt/rule/adam8bit.hpp>

#include "support/checks.hpp"
#include "support/script.hpp"

namespace test {
namespace {

using namespace so::detail;

/// Covers an empty job, a tail alone, a tile and a bit, and enough tiles for streaming stores.
constexpr std::array<std::int64_t, 4> sizes = {0, 13, 8192 + 77, (40 * 8192) + 129};

template <class Check>
void on_each_target(const Check& check) {
  for (const std::int64_t target : hwy::SupportedAndGeneratedTargets()) {
    INFO(std::string(hwy::TargetName(target)));
    hwy::SetSupportedTargetsForTest(target);
    check();
  }
  hwy::SetSupportedTargetsForTest(0);
}

/// An array that starts `skew` elements past an aligned address, with guard elements after it.
template <class T>
class Array {
 public:
  /// Magnitudes range from subnormal to 8.
  Array(std::uint64_t seed, std::int64_t size, std::int64_t skew)
      : size_(size + 64),
        memory_(CpuContext(1).allocate(Space::host, (size_ + skew) * so::size_of(so::dtype_of<T>))),
        data_(reinterpret_cast<T*>(memory_.get()) + skew) {
    const Values values = noise(seed, size_);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const float usual = i % 7 == 0 ? 0x1p-16F : 8;
      data_[i] = T(values[i] * (i % 61 == 0 ? 0x1p-130F : usual));
    }
  }

  [[nodiscard]] T* data() const { return data_; }
  bool operator==(const Array& other) const {
    return std::memcmp(data_, other.data_, static_cast<std::size_t>(size_) * sizeof(T)) == 0;
  }

 private:
  std::int64_t size_;
  Allocation memory_;
  T* data_;
};

struct Reduced {
  Array<float> sum;
  std::vector<double> squares{};
  bool operator==(const Reduced&) const = default;
};

template <class T>
void check_reduce(std::int64_t size, int count, std::int64_t skew,
                  so::DType sum_type = so::DType::fp32) {
  std::vector<Array<T>> sources;
  std::vector<const void*> pointers(static_cast<std::size_t>(count));
  for (const void*& pointer : pointers) {
    pointer = sources.emplace_back(mix(sources.size()), size, skew).data();
  }
  const auto run = [&](auto kernel) {
    Reduced out{{99, size, skew}};
    const TileList tiles = TileList::over(size);
    std::vector<TileReport> reports(static_cast<std::size_t>(tiles.size));
    for (const bool accumulate : {false, true}) {
      kernel({tiles,
              {pointers.data(), count, so::dtype_of<T>},
              out.sum.data(),
              accumulate,
              reports.data(),
              sum_type},
             {0, tiles.size});
      for (const TileReport& report : reports) out.squares.push_back(report.sum_of_squares);
    }
    return out;
  };
  const Reduced expected = run(scalar::reduce);
  on_each_target([&] { CHECK(run(simd::reduce) == expected); });
}

TEST_CASE_TEMPLATE("the SIMD reduce-scatter has the scalar one's bits", T, float, so::float16,
                   so::bfloat16) {
  for (const std::int64_t size : sizes) {
    CAPTURE(size);
    check_reduce<T>(size, 1, 0);
    check_reduce<T>(size, 2, 3);
  }
  for (const int count : {4, 5, 8, 19}) check_reduce<T>(8192 + 3000, count, 0);
  for (const std::int64_t size : sizes) check_reduce<T>(size, 3, 0, so::DType::bf16);
}

template <class T>
struct Updated {
  Array<float> master;
  Array<float> m;
  Array<float> v;
  Array<T> weights;
  bool operator==(const Updated&) const = default;
};

template <class T, class Kernel>
Updated<T> run_update(const Kernel& kernel, std::int64_t size, std::int64_t skew, bool active) {
  Updated<T> out{{1, size, skew}, {2, size, skew}, {3, size, skew}, {4, size, skew}};
  const Array<float> gradient(5, size, skew);
  for (float& v : std::span(out.v.data(), static_cast<std::size_t>(size))) v = std::abs(v);
  const ParamSetting<so::Adam> setting{
      so::Adam::coefficients({.decoupled = skew == 0}, {0.01, 0.1, 3}), active};
  const TileList tiles = TileList::over(size);
  kernel({tiles,
          gradient.data(),
          0.3F,
          out.master.data(),
          {out.m.data(), out.v.data()},
          out.weights.data(),
          so::dtype_of<T>,
          &setting},
         {0, tiles.size});
  return out;
}

TEST_CASE_TEMPLATE("the SIMD update has the scalar one's bits", T, float, so::float16,
                   so::bfloat16) {
  for (const std::int64_t size : sizes) {
    for (const std::pair<int, bool>& variant : {std::pair(0, true), {5, true}, {0, false}}) {
      CAPTURE(size);
      const auto run = [&](auto kernel) {
        return run_update<T>(kernel, size, variant.first, variant.second);
      };
      const Updated<T> expected = run(scalar::update<so::Adam>);
      on_each_target([&] { CHECK(run(simd::update<so::Adam>) == expected); });
    }
  }
}

TEST_CASE("quantizing has the scalar kernel's bits on every target, for every 16-bit pattern") {
  constexpr std::size_t count = 1 << 16;
  for (const so::DType type : {so::DType::fp16, so::DType::bf16}) {
    for (const std::size_t stride : {1U, 40503U}) {
      const auto round_trip = [&](const auto& kernel) {
        std::vector<std::uint16_t> bits(count);
        for (std::size_t i = 0; i < count; ++i) bits[i] = static_cast<std::uint16_t>(i * stride);
        std::vector<QuantizedBlock> blocks(count / block_elements);
        for (const bool decodes : {false, true}) {
          kernel({bits.data(), type, blocks.data(), std::ssize(blocks), decodes},
                 {0, std::ssize(blocks)});
        }
        return bits;
      };
      const std::vector<std::uint16_t> expected = round_trip(scalar::quantize);
      on_each_target([&] { CHECK((round_trip(simd::quantize) == expected)); });
    }
  }
}

TEST_CASE("so has the update of a master in two halves, with ties, infinities and NaNs") {
  constexpr std::int64_t size = 1 << 16;
  const Array<so::bfloat16> first(1, size, 0);
  const Array<so::bfloat16> second(2, size, 0);
  const std::array<const void*, 2> terms = {first.data(), second.data()};
  for (const bool active : {true, false}) {
    const auto run = [&](auto kernel) {
      std::vector<std::uint16_t> halves(3 * size);
      for (std::size_t i = 0; i < size; ++i) {
        halves[i] = static_cast<std::uint16_t>(i);
        halves[size + i] = static_cast<std::uint16_t>(i % 3 == 0 ? 0x8000 : mix(i));
      }
      auto* const uppers = reinterpret_cast<Bits16*>(halves.data());
      std::vector<float> moments(2 * size);
      const ParamSetting<so::Adam> setting{so::Adam::coefficients({}, {0.01, 0.1, 1}), active};
      kernel({.tiles = TileList::over(size),
              .moments = {moments.data(), moments.data() + size},
              .weights = uppers + (2 * size),
              .weight_type = so::DType::bf16,
              .settings = &setting,
              .sources = {terms.data(), 2, so::DType::bf16},
              .uppers = uppers,
              .remainders = uppers + size,
              .rounds_sum = true},
             {0, size / tile_elements});
      return halves;
    };
    const std::vector<std::uint16_t> expected = run(scalar::update<so::Adam>);
    on_each_target([&] { CHECK(run(simd::update<so::Adam>) == expected); });
  }
}

/// Against the scalar kernels with a stored sum, which share no path with it.
template <class T, class Source>
void check_recomputed_sum(std::int64_t size, int count) {
  std::vector<Array<Source>> terms;
  std::vector<const void*> pointers(static_cast<std::size_t>(count));
  for (const void*& pointer : pointers)
    pointer = terms.emplace_back(6 + terms.size(), size, 0).data();
  const Sources sources{pointers.data(), count, so::dtype_of<Source>};
  const TileList tiles = TileList::over(size);
  const Array<float> sum(9, size, 0);
  const auto squares = [&](auto kernel, float* target) {
    std::vector<TileReport> reports(static_cast<std::size_t>(tiles.size));
    kernel({tiles, sources, target, false, reports.data()}, {0, tiles.size});
    std::vector<double> result(reports.size());
    std::ranges::transform(reports, result.begin(), &TileReport::sum_of_squares);
    return result;
  };
  const auto run = [&](auto kernel, bool recompute) {
    const auto with_gradient = [&](UpdateJob job, Range part) {
      job.gradient = recompute ? nullptr : sum.data();
      job.sources = recompute ? sources : Sources{};
      kernel(job, part);
    };
    return run_update<T>(with_gradient, size, 0, true);
  };
  const std::vector<double> expected_squares = squares(scalar::reduce, sum.data());
  const Updated<T> expected = run(scalar::update<so::Adam>, false);
  CHECK(squares(scalar::reduce, nullptr) == expected_squares);
  CHECK(run(scalar::update<so::Adam>, true) == expected);
  on_each_target([&] {
    CHECK(squares(simd::reduce, nullptr) == expected_squares);
    CHECK(run(simd::update<so::Adam>, true) == expected);
  });
}

TEST_CASE_TEMPLATE("so have the norm and the update that store no sum of the ranks' gradients", T,
                   float, so::float16, so::bfloat16) {
  for (const std::int64_t size : sizes) {
    CAPTURE(size);
    check_recomputed_sum<T, T>(size, 3);
    check_recomputed_sum<T, float>(size, 2);  // As when accumulating.
  }
}

TEST_CASE(
    "so has the 8-bit update with an EMA, from squares that underflow to ones that overflow") {
  for (const std::int64_t size : sizes) {
    const auto run = [&](auto kernel) {
      const auto count = static_cast<std::size_t>(size);
      const std::size_t blocks = (count + 255) / 256;
      Values floats = noise(1, 2 * size);  // The masters, the averages, and then the peaks.
      floats.resize(2 * (count + blocks));
      Bytes codes(2 * count);
      std::vector<so::bfloat16> weights(count);
      const TileList tiles = TileList::over(size);
      for (int step = 1; step <= 4; ++step) {
        Values gradient = noise(mix(step), size);
        for (std::size_t i = 0; i < count; ++i) {
          const auto exponent = static_cast<int>((((i / 256) % 9) * 25) + (i % 23)) - 122;
          gradient[i] = std::ldexp(gradient[i], exponent);
        }
        const so::Adam8bit rule;
        ParamSetting<so::Adam8bit> setting{};
        info_of<so::Adam8bit>().write_setting(&rule, {}, so::ParamStep{0.01, 0.1, step}, {"p"},
                                              reinterpret_cast<std::byte*>(&setting));
        setting.active = step != 3;
        float* peaks = floats.data() + (2 * count);
        kernel({tiles,
                gradient.data(),
                0.3F,
                floats.data(),
                {codes.data(), codes.data() + count},
                weights.data(),
                so::DType::bf16,
                &setting,
                {peaks, peaks + blocks},
                floats.data() + count,
                0.1F},
               {0, tiles.size});
      }
      CHECK(std::ranges::all_of(floats, [](float value) { return std::isfinite(value); }));
      for (const auto part : {std::as_bytes(std::span(floats)), std::as_bytes(std::span(weights))})
        codes.insert(codes.end(), part.begin(), part.end());
      return codes;
    };
    const Bytes expected = run(scalar::update<so::Adam8bit>);
    on_each_target([&] { CHECK((run(simd::update<so::Adam8bit>) == expected)); });
  }
}

TEST_CASE("the streaming copy copies exactly its bytes, at any alignment") {
  const Values values = noise(1, 100);
  const auto source = std::as_bytes(std::span(values));
  on_each_target([&] {
    for (std::int64_t skew = 0; skew < 70; skew += 3) {
      for (const std::int64_t count : {0, 5, 64, 333}) {
        Bytes actual(source.size() + 70);
        Bytes expected = actual;
        simd::copy(actual.data() + skew, source.data() + 1, count);
        std::copy_n(source.begin() + 1, count, expected.begin() + skew);
        CHECK((actual == expected));
      }
    }
  });
}

TEST_CASE_TEMPLATE("the SIMD casts agree on every 16-bit value, and at every tie", T, so::float16,
                   so::bfloat16) {
  constexpr std::int64_t count = 1 << 16;
  std::vector<T> all(count);
  for (std::size_t i = 0; i < all.size(); ++i) all[i].bits = static_cast<std::uint16_t>(i);
  // With one of these added, each value lands on, just below or just above a tie.
  for (const float share : {0.0F, 0.5F, 0.499F, 0.501F}) {
    std::vector<T> steps(count);
    for (std::size_t i = 0; i + 1 < all.size(); ++i) {
      steps[i] = T(share * (static_cast<float>(all[i + 1]) - static_cast<float>(all[i])));
    }
    const auto run = [&](auto kernel) {
      std::vector<T> sum = all;
      kernel({sum.data(), so::dtype_of<T>, steps.data(), so::dtype_of<T>, count, true}, {0, count});
      Values wide(count);
      kernel({wide.data(), so::DType::fp32, sum.data(), so::dtype_of<T>, count, false}, {0, count});
      const auto bytes = std::as_bytes(std::span(wide));
      return Bytes(bytes.begin(), bytes.end());
    };
    const Bytes expected = run(scalar::add);
    on_each_target([&] { CHECK((run(simd::add) == expected)); });
  }
}

TEST_CASE("the trainer's rounding mode changes no bit, and is put back") {
  const TwoUnits m;
  const auto run = [&](int mode) {
    Values master;
    train({1, {.stage = 2}, {.max_grad_norm = 1}}, m.model, [&](TestOptimizer& opt, so::Group&) {
      opt.set_all(1);
      const Values gradient = noise(1, TwoUnits::size);
      std::fesetround(mode);
      for (int step = 0; step < 5; ++step) {
        for (int micro = 0; micro < 3; ++micro) opt.backward(m.first)->write_grad(m.a, gradient);
        opt.step();
      }
      CHECK(std::fegetround() == mode);
      std::fesetround(FE_TONEAREST);
      master = opt.master_weight(m.a);
    });
    return master;
  };
  CHECK(run(FE_UPWARD) == run(FE_TONEAREST));
}

}  // namespace
}  // namespace test
