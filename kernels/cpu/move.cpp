// Kernels that only move elements: adding, converting, quantizing or copying an array.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "shardopt/detail/ops/scalar.hpp"
#include "shardopt/detail/ops/simd.hpp"

#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "move.cpp"
#include <hwy/cache_control.h>
#include <hwy/foreach_target.h>
#include <hwy/highway.h>

#include "strip-inl.hpp"

HWY_BEFORE_NAMESPACE();
namespace shardopt::detail::simd::HWY_NAMESPACE {
namespace {

#ifdef SHARDOPT_SIMD

template <class Target, class Source>
void add_elements(const AddJob& job, Range elements) {
  auto* target = static_cast<Target*>(job.target);
  const auto* source = static_cast<const Source*>(job.source);
  const bool accumulate = job.accumulate;
  std::int64_t i = elements.begin;
  for (; i + width <= elements.end; i += width) {
    store(accumulate ? hn::Add(load(target + i), load(source + i)) : load(source + i), target + i);
  }
  scalar::add_as<Target, Source>(job, {i, elements.end});
}

void add_on_target(const AddJob& job, Range elements) {
  with_types_of(job, [&]<class Target, class Source>(Target, Source) {
    add_elements<Target, Source>(job, elements);
  });
}

void copy_on_target(std::byte* target, const std::byte* source, std::int64_t bytes) {
  constexpr std::int64_t step = width * sizeof(float);
  const auto to_alignment =
      static_cast<std::int64_t>(-reinterpret_cast<std::uintptr_t>(target) % step);
  std::int64_t i = std::min(to_alignment, bytes);
  scalar::copy(target, source, i);
  for (; i + step <= bytes; i += step) {
    store<true>(load(reinterpret_cast<const float*>(source + i)),
                reinterpret_cast<float*>(target + i));
  }
  hwy::FlushStream();
  scalar::copy(target + i, source + i, bytes - i);
}

template <class T>
void encode_run(const T* weights, Code* codes, float& scale) {
  Strip peaks(0.0F);
  for (int i = 0; i < QuantizedBlock::run; i += Strip::size)
    peaks = max(peaks, finite_magnitude(load_strip(weights + i)));
  scale = largest_of(peaks) / QuantizedBlock::levels;
  for (int i = 0; i < QuantizedBlock::run; i += Strip::size)
    store_strip(quantized(load_strip(weights + i), Strip(scale)), codes + i);
}

template <class T>
void quantize_blocks(const QuantizeJob& job, Range blocks) {
  for (std::int64_t index = blocks.begin; index < blocks.end; ++index) {
    T* weights = static_cast<T*>(job.weights) + (index * block_elements);
    Code* codes = &job.blocks[index].codes[0];
    for (float& scale : job.blocks[index].scales) {
      if (!job.decodes) encode_run(weights, codes, scale);
      for (int i = 0; job.decodes && i < QuantizedBlock::run; i += Strip::size)
        store_strip(dequantized(load_strip(codes + i), Strip(scale)), weights + i);
      weights += QuantizedBlock::run;
      codes += QuantizedBlock::run;
    }
  }
}

void quantize_on_target(const QuantizeJob& job, Range blocks) {
  job.type == DType::fp16 ? quantize_blocks<float16>(job, blocks)
                          : quantize_blocks<bfloat16>(job, blocks);
}

#else

void quantize_on_target(const QuantizeJob& job, Range blocks) { scalar::quantize(job, blocks); }
void add_on_target(const AddJob& job, Range elements) { scalar::add(job, elements); }
void copy_on_target(std::byte* target, const std::byte* source, std::int64_t bytes) {
  scalar::copy(target, source, bytes);
}

#endif

}  // namespace
}  // namespace shardopt::detail::simd::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardopt::detail::simd {

HWY_EXPORT(add_on_target);
HWY_EXPORT(copy_on_target);
HWY_EXPORT(quantize_on_target);

void quantize(const QuantizeJob& job, Range blocks) {
  HWY_DYNAMIC_DISPATCH(quantize_on_target)(job, blocks);
}

void add(const AddJob& job, Range elements) { HWY_DYNAMIC_DISPATCH(add_on_target)(job, elements); }

void copy(std::byte* target, const std::byte* source, std::int64_t bytes) {
  HWY_DYNAMIC_DISPATCH(copy_on_target)(target, source, bytes);
}

}  // namespace shardopt::detail::simd
#endif
