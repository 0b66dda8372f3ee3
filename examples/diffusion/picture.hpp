#pragma once

#include <cstdint>
#include <string>

namespace diffusion {

/// `rgb` is [height, width, 3]. Throws if the file cannot be written.
void write_png(const std::string& path, const std::uint8_t* rgb, std::int64_t height,
               std::int64_t width);

}  // namespace diffusion
