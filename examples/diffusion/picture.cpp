#include "picture.hpp"

#include <png.h>

#include <stdexcept>

namespace diffusion {

void write_png(const std::string& path, const std::uint8_t* rgb, std::int64_t height,
               std::int64_t width) {
  png_image image{};
  image.version = PNG_IMAGE_VERSION;
  image.width = static_cast<png_uint_32>(width);
  image.height = static_cast<png_uint_32>(height);
  image.format = PNG_FORMAT_RGB;
  if (png_image_write_to_file(&image, path.c_str(), 0, rgb, 0, nullptr) == 0)
    throw std::runtime_error("cannot write '" + path + "': " + image.message);
}

}  // namespace diffusion
