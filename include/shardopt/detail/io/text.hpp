#pragma once

#include <iconv.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/detail/base/format.hpp"
#include "shardopt/detail/io/file.hpp"

namespace shardopt::detail {

inline std::string lower_case(std::string_view text) {
  std::string lower(text);
  for (char& letter : lower) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return lower;
}

/// For quoting what a file holds, which may be of any length.
inline std::string shortened(std::string_view text, std::size_t limit = 120) {
  return formatted("{}{}", text.substr(0, limit), text.size() > limit ? "..." : "");
}

inline std::string_view trimmed(std::string_view text, std::string_view blanks = " \t\r\n") {
  text.remove_prefix(std::min(text.size(), text.find_first_not_of(blanks)));
  return text.substr(0, text.find_last_not_of(blanks) + 1);  // npos + 1 is 0
}

/// UTF-8 with no byte order mark, from that or from UTF-16, which Windows tools write.
inline std::string as_utf8(std::string bytes) {
  if (bytes.starts_with("\xEF\xBB\xBF")) return bytes.substr(3);
  if (!bytes.starts_with("\xFF\xFE") && !bytes.starts_with("\xFE\xFF")) return bytes;
  std::string text(2 * bytes.size(), '\0');
  char* in = bytes.data();
  char* out = text.data();
  std::size_t unread = bytes.size();
  std::size_t room = text.size();
  iconv_t converter = iconv_open("UTF-8", "UTF-16");
  const bool is_broken = iconv(converter, &in, &unread, &out, &room) != 0 && errno == EILSEQ;
  iconv_close(converter);
  if (is_broken) fail<FileError>("its UTF-16 is broken at byte {}", in - bytes.data());
  text.resize(text.size() - room);
  return text;
}

/// A file that a person may have saved.
inline std::string read_text(const Path& path, std::int64_t max_bytes) {
  std::string bytes = read_whole_file(path, max_bytes);
  return parsing(path, [&] { return as_utf8(std::move(bytes)); });
}

}  // namespace shardopt::detail
