#pragma once

// JSON as DeepSpeed reads it, which is Hjson: comments, single or no quotes, and commas that are
// spare, or missing at the end of a line. No packaged library reads that.

#include <algorithm>
#include <charconv>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "shardopt/detail/config/document.hpp"

namespace shardopt::detail::config {

class HjsonParser {
 public:
  HjsonParser(std::string_view text, Document& document) : rest_(text), document_(document) {}

  /// False, with nothing read, if the text does not start as an object does.
  bool parse() {
    skip_blanks();
    if (!rest_.starts_with('{')) return false;
    value("", 0);
    skip_blanks();
    if (!rest_.empty()) unexpected("the end of the file");
    return true;
  }

 private:
  // NOLINTBEGIN(misc-no-recursion): Document bounds the depth
  void value(const std::string& key, int depth) {
    const int line = line_;
    if (rest_.starts_with("{{") || rest_.starts_with("${"))
      return document_.add(key, placeholder(), line);
    if (accept('{')) return children(key, depth + 1, '}');
    if (accept('[')) return children(key, depth + 1, ']');
    if (at_quote()) return document_.add(key, quoted(), line);
    const std::string_view text = bare(",]}\r\n", "a value");
    if (text != "null" && text != "None") document_.add(key, text, line);
  }

  void children(const std::string& parent, int depth, char closer) {
    skip_blanks();
    for (int index = 0; !accept(closer); ++index) {
      if (rest_.empty()) unexpected(formatted("'{}'", closer));
      const int line = line_;
      value(document_.child(parent, closer == '}' ? member_name() : std::to_string(index), depth,
                            line),
            depth);
      const int value_line = line_;
      skip_blanks();
      if (!accept(',') && line_ == value_line && !rest_.starts_with(closer))
        unexpected(formatted("',' or '{}'", closer));
      skip_blanks();
    }
  }
  // NOLINTEND(misc-no-recursion)

  std::string member_name() {
    std::string name = at_quote() ? quoted() : std::string(bare(":,[]{} \t\r\n", "a key"));
    skip_blanks();
    if (!accept(':')) unexpected("':'");
    skip_blanks();
    return name;
  }

  [[nodiscard]] bool at_quote() const { return rest_.starts_with('"') || rest_.starts_with('\''); }

  std::string quoted() {
    const char quote = take(1).front();
    std::string text;
    while (!accept(quote)) {
      if (rest_.empty() || rest_.starts_with('\n')) unexpected("the closing quote");
      accept('\\') ? append_escaped(text) : void(text += take(1));
    }
    return text;
  }

  /// Any other backslash stays, as in a Windows path.
  void append_escaped(std::string& text) {
    constexpr std::string_view written = "\"'\\/bfnrt";
    constexpr std::string_view meant = "\"'\\/\b\f\n\r\t";
    std::string utf16 = "\xFE\xFF";
    for (std::uint16_t code = 0;
         rest_.starts_with('u') && rest_.size() > 4 &&
         std::from_chars(rest_.data() + 1, rest_.data() + 5, code, 16).ptr == rest_.data() + 5;) {
      utf16 += {static_cast<char>(code >> 8U), static_cast<char>(code)};
      take(5);
      if (!rest_.starts_with("\\u")) return void(text += as_utf8(utf16));
      take(1);
    }
    const std::size_t known = rest_.empty() ? std::string_view::npos : written.find(rest_.front());
    text += known == std::string_view::npos ? '\\' : meant[known];
    if (known != std::string_view::npos) take(1);
  }

  std::string_view bare(std::string_view enders, std::string_view wanted) {
    std::size_t end = 0;
    while (end < rest_.size() && enders.find(rest_[end]) == std::string_view::npos &&
           !starts_comment(rest_.substr(end)))
      ++end;
    if (end == 0) unexpected(wanted);
    if (const std::string_view text = rest_.substr(0, end);
        text.find('"') != std::string_view::npos) {
      document_.fail_at(line_, formatted("a comma or a quote is missing in: {}", shortened(text)));
    }
    return trimmed(take(end));
  }

  /// It becomes an error where its key is read, which can then say what belongs there.
  std::string_view placeholder() {
    const std::string_view closer = rest_.starts_with("{{") ? "}}" : "}";
    const std::size_t end = rest_.substr(0, 200).find(closer);
    if (end == std::string_view::npos) unexpected("a value");
    return take(end + closer.size());
  }

  static bool starts_comment(std::string_view text) {
    return text.starts_with('#') || text.starts_with("//") || text.starts_with("/*");
  }

  void skip_blanks() {
    for (;;) {
      take(rest_.find_first_not_of(" \t\r\n"));
      if (rest_.starts_with("\xC2\xA0")) {  // A no-break space, pasted from a web page.
        take(2);
      } else if (rest_.starts_with("/*")) {
        const std::size_t end = rest_.find("*/", 2);
        if (end == std::string_view::npos) document_.fail_at(line_, "a comment is never closed");
        take(end + 2);
      } else if (starts_comment(rest_)) {
        take(rest_.find('\n'));
      } else {
        return;
      }
    }
  }

  bool accept(char mark) { return rest_.starts_with(mark) && !take(1).empty(); }

  std::string_view take(std::size_t bytes) {
    const std::string_view taken = rest_.substr(0, bytes);
    rest_.remove_prefix(taken.size());
    line_ += static_cast<int>(std::ranges::count(taken, '\n'));
    return taken;
  }

  [[noreturn]] void unexpected(std::string_view wanted) const {
    const std::string found =
        formatted("'{}'", shortened(rest_.substr(0, rest_.find_first_of("\r\n")), 40));
    document_.fail_at(line_, formatted("expected {}, but found {}", wanted,
                                       rest_.empty() ? "the end of the file" : found));
  }

  std::string_view rest_;
  Document& document_;
  int line_ = 1;
};

}  // namespace shardopt::detail::config
