#include "parameters.hpp"

#include <algorithm>
#include <cmath>
#include <stdexcept>
#include <string>

#include "random.hpp"

namespace gpt {

Parameters::Parameters(const Dimensions& sizes) : dimensions(sizes) {
  const std::int64_t width = sizes.width;
  if (width % sizes.heads != 0) throw std::runtime_error("the width must be a multiple of --heads");
  const auto affine = [&](so::UnitId unit, const std::string& name, const so::Shape& shape) {
    const so::ParamOptions no_decay{.weight_decay = 0.0};
    const bool is_norm = shape.size() == 1;
    return Affine{
        model.add_param(unit, name + ".weight", shape, is_norm ? no_decay : so::ParamOptions{}),
        model.add_param(unit, name + ".bias", {shape[shape.size() - 1]}, no_decay)};
  };

  embedding = model.add_unit("embedding");
  tokens = model.add_param(embedding, "transformer.wte.weight", {sizes.vocabulary, width});
  positions = model.add_param(embedding, "transformer.wpe.weight", {sizes.context, width});
  model.add_alias(tokens, "lm_head.weight");
  for (int layer = 0; layer < sizes.layers; ++layer) {
    const std::string name = "transformer.h." + std::to_string(layer);
    const so::UnitId unit = model.add_unit(name);
    blocks.push_back({unit, affine(unit, name + ".ln_1", {width}),
                      affine(unit, name + ".attn.c_attn", {width, 3 * width}),
                      affine(unit, name + ".attn.c_proj", {width, width}),
                      affine(unit, name + ".ln_2", {width}),
                      affine(unit, name + ".mlp.c_fc", {width, 4 * width}),
                      affine(unit, name + ".mlp.c_proj", {4 * width, width})});
  }
  head = model.add_unit("head");
  final_norm = affine(head, "transformer.ln_f", {width});
}

void Parameters::initial_values(so::ParamId param, std::uint64_t seed, std::int64_t first,
                                std::span<float> values) const {
  const std::string& name = model.name(param);
  if (model.shape(param).size() == 1) {
    std::ranges::fill(values, name.ends_with(".bias") ? 0.0F : 1.0F);
    return;
  }
  const bool feeds_residual = name.ends_with("c_proj.weight");
  const float spread =
      feeds_residual ? 0.02F / std::sqrt(2.0F * static_cast<float>(dimensions.layers)) : 0.02F;
  const std::uint64_t stream = random_bits(seed, param.index());
  auto index = static_cast<std::uint64_t>(first);
  for (float& value : values) value = spread * random_normal(stream, index++);
}

}  // namespace gpt
