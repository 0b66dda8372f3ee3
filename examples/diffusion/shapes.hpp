#pragma once

// The training data: one coloured shape per image, and a caption such as "red circle".

#include <array>
#include <cstdint>
#include <string_view>
#include <vector>

namespace diffusion {

inline constexpr std::int64_t side = 32;
inline constexpr std::array<std::string_view, 4> colours = {"red", "green", "blue", "yellow"};
inline constexpr std::array<std::string_view, 4> shapes = {"circle", "square", "triangle", "cross"};

/// The words are the colours, the shapes, and a blank.
inline constexpr auto first_shape = static_cast<std::int64_t>(colours.size());
inline constexpr auto blank = first_shape + static_cast<std::int64_t>(shapes.size());
inline constexpr std::int64_t caption_words = 2;

struct Drawings {
  /// [images, 3, side, side], from -1 to 1.
  std::vector<float> pixels;
  /// [images, caption_words]
  std::vector<std::int64_t> words;
};

/// Images `first` to `end` of an endless series. One caption in ten is blank, for guidance.
Drawings draw(std::uint64_t seed, std::int64_t first, std::int64_t end, bool outlines);

}  // namespace diffusion
