#pragma once

// Diffusion along straight lines: at noise level t, an image is (1 - t) clean + t noise.

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>

#include "flags.hpp"
#include "networks.hpp"
#include "shapes.hpp"

namespace diffusion {

/// The sum over the samples. Each has its own seed, so the batch is the same on any number of
/// ranks.
inline Tensor loss_of(const TextToImage& model, const Flags& flags, launch::Samples samples) {
  const std::int64_t count = samples.end - samples.first;
  const Drawings drawings = draw(flags.seed, samples.first, samples.end, flags.outlines);
  const Tensor clean = torch::tensor(drawings.pixels).view({count, 3, side, side});
  const Tensor words = torch::tensor(drawings.words).view({count, caption_words});
  const Tensor noise = torch::empty_like(clean);
  const Tensor level = torch::empty({count});
  for (std::int64_t i = 0; i < count; ++i) {
    const auto random = at::detail::createCPUGenerator(
        (flags.seed * 1'000'003) + static_cast<std::uint64_t>(samples.first + i));
    noise[i].normal_(0, 1, random);
    // The shape is decided at high levels, so those are drawn more often.
    level[i].uniform_(0, 1, random).sqrt_();
  }
  const Tensor noisy = torch::lerp(clean, noise, level.view({count, 1, 1, 1}));
  return (model.forward(noisy, level, words) - clean).square().mean({1, 2, 3}).sum();
}

inline constexpr std::int64_t samples_per_caption = 2;

/// A row of images for each colour, with the shapes in order. Returns [height, width, 3] bytes.
inline Tensor sample_grid(const TextToImage& model, const Flags& flags) {
  constexpr double guidance = 1.5;
  constexpr std::int64_t zoom = 3;
  const Tensor words =
      torch::cartesian_prod({torch::arange(first_shape), torch::arange(first_shape, blank)})
          .repeat_interleave(samples_per_caption, 0);
  Tensor images =
      torch::randn({words.size(0), 3, side, side}, at::detail::createCPUGenerator(flags.seed));
  for (int left = flags.sample_steps; left > 0; --left) {
    const Tensor level =
        torch::full({words.size(0)}, static_cast<double>(left) / flags.sample_steps);
    const Tensor clean = torch::lerp(model.forward(images, level, torch::full_like(words, blank)),
                                     model.forward(images, level, words), guidance);
    images = torch::lerp(images, clean.clamp(-1, 1), 1.0 / left);
  }
  const Tensor framed = torch::constant_pad_nd(images, {1, 1, 1, 1}, 0);
  const Tensor rows = framed.unflatten(0, {first_shape, -1}).permute({0, 3, 1, 4, 2});
  const Tensor grid =
      rows.flatten(2, 3).flatten(0, 1).repeat_interleave(zoom, 0).repeat_interleave(zoom, 1);
  return ((grid + 1) * 127.5).round().to(torch::kUInt8).contiguous();
}

}  // namespace diffusion
