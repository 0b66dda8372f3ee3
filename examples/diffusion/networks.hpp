#pragma once

// Ordinary LibTorch modules, but for one thing: a unit is entered with `call`.

#include <torch/nn/modules/conv.h>
#include <torch/nn/modules/embedding.h>
#include <torch/nn/modules/linear.h>
#include <torch/nn/modules/normalization.h>

#include <array>
#include <cstdint>
#include <memory>
#include <shardopt/interop/libtorch.hpp>

#include "shapes.hpp"

namespace diffusion {

namespace nn = torch::nn;
using shardopt::libtorch::call;
using torch::Tensor;

inline constexpr std::int64_t condition_width = 64;

/// One vector per caption.
struct TextEncoder : nn::Module {
  nn::Embedding embed = register_module("embed", nn::Embedding(blank + 1, condition_width));
  nn::Linear mix =
      register_module("mix", nn::Linear(caption_words* condition_width, condition_width));
  nn::LayerNorm norm =
      register_module("norm", nn::LayerNorm(nn::LayerNormOptions({condition_width})));

  Tensor forward(const Tensor& words) { return norm(mix(embed(words).flatten(1))); }
};

/// A 3 x 3 convolution, with a LoRA adapter if it has a rank.
struct Conv : nn::Module {
  nn::Conv2d base;
  nn::Conv2d lora_down = nullptr;
  nn::Conv2d lora_up = nullptr;

  Conv(std::int64_t in, std::int64_t out, int lora_rank)
      : base(register_module("base", nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1)))) {
    if (lora_rank == 0) return;
    lora_down = register_module(
        "lora_down", nn::Conv2d(nn::Conv2dOptions(in, lora_rank, 3).padding(1).bias(false)));
    lora_up =
        register_module("lora_up", nn::Conv2d(nn::Conv2dOptions(lora_rank, out, 1).bias(false)));
    lora_up->weight.detach().zero_();
  }

  Tensor forward(const Tensor& x) { return lora_up ? base(x) + lora_up(lora_down(x)) : base(x); }
};

/// A residual block whose features the condition scales and shifts.
struct Block : nn::Module {
  std::shared_ptr<Conv> first;
  std::shared_ptr<Conv> second;
  nn::Linear modulate;
  nn::Conv2d shortcut;

  Block(std::int64_t in, std::int64_t out, int lora_rank)
      : first(register_module("first", std::make_shared<Conv>(in, out, lora_rank))),
        second(register_module("second", std::make_shared<Conv>(out, out, lora_rank))),
        modulate(register_module("modulate", nn::Linear(condition_width, 2 * out))),
        shortcut(register_module("shortcut", nn::Conv2d(in, out, 1))) {}

  Tensor forward(const Tensor& x, const Tensor& condition) {
    const auto scale_and_shift = modulate(condition).unsqueeze(2).unsqueeze(3).chunk(2, 1);
    const Tensor h = torch::group_norm(first->forward(x), 8);
    return shortcut(x) + second->forward(torch::silu(
                             torch::addcmul(scale_and_shift[1], h, scale_and_shift[0] + 1)));
  }
};

/// A U-Net that guesses the clean image. Its blocks are units, and the rest is one more.
struct Denoiser : nn::Module {
  Tensor frequencies = register_buffer("frequencies", torch::logspace(0, 1.7, condition_width / 2));
  nn::Linear time = register_module("time", nn::Linear(condition_width, condition_width));
  nn::Linear text = register_module("text", nn::Linear(condition_width, condition_width));
  std::shared_ptr<nn::Module> list = register_module("blocks", std::make_shared<nn::Module>());
  std::array<std::shared_ptr<Block>, 5> blocks;
  std::shared_ptr<Conv> head;

  explicit Denoiser(int lora_rank)
      : head(register_module("head", std::make_shared<Conv>(32, 12, lora_rank))) {
    constexpr std::array<std::int64_t, 5> in = {12, 32, 48, 48, 32};
    constexpr std::array<std::int64_t, 5> out = {32, 48, 48, 32, 32};
    for (std::size_t i = 0; i < blocks.size(); ++i) {
      blocks[i] = list->register_module(std::to_string(i),
                                        std::make_shared<Block>(in[i], out[i], lora_rank));
    }
  }

  /// `level` is each image's noise, from 0 to 1, in fp32.
  Tensor forward(const Tensor& noisy, const Tensor& level, const Tensor& caption) {
    const Tensor angles = level.unsqueeze(1) * frequencies;
    const Tensor condition = torch::silu(
        time(torch::cat({angles.sin(), angles.cos()}, 1).to(noisy.dtype())) + text(caption));
    const auto doubled = [](const Tensor& x) {
      return torch::upsample_nearest2d(x, {2 * x.size(2), 2 * x.size(3)});
    };
    const Tensor fine = call(blocks[0], torch::pixel_unshuffle(noisy, 2), condition);
    const Tensor medium = call(blocks[1], torch::avg_pool2d(fine, 2), condition);
    const Tensor coarse = call(blocks[2], torch::avg_pool2d(medium, 2), condition);
    Tensor x = call(blocks[3], doubled(coarse) + medium, condition);
    x = call(blocks[4], doubled(x) + fine, condition);
    return torch::pixel_shuffle(head->forward(x), 2);
  }
};

/// Both networks, so that one optimizer holds them under one norm.
struct TextToImage : nn::Module {
  std::shared_ptr<TextEncoder> encoder =
      register_module("encoder", std::make_shared<TextEncoder>());
  std::shared_ptr<Denoiser> denoiser;

  explicit TextToImage(int lora_rank)
      : denoiser(register_module("denoiser", std::make_shared<Denoiser>(lora_rank))) {}

  /// Takes and returns fp32, whatever the precision of the weights.
  [[nodiscard]] Tensor forward(const Tensor& noisy, const Tensor& level,
                               const Tensor& words) const {
    const Tensor caption = call(encoder, words);
    return call(denoiser, noisy.to(caption.dtype()), level, caption).to(torch::kFloat32);
  }
};

}  // namespace diffusion
