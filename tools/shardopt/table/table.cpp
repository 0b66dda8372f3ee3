// Tells a table's tensors from its title, header, totals and footer.

#include "table.hpp"

#include <algorithm>
#include <map>
#include <shardopt/detail/base/require.hpp>
#include <shardopt/detail/io/text.hpp>

#include "header.hpp"
#include "json.hpp"
#include "lines.hpp"
#include "numbers.hpp"
#include "row.hpp"

namespace command {
namespace table {
namespace {

using so::detail::fail;
using so::detail::formatted;

constexpr std::size_t max_notes = 5;
/// Smaller tensors too often add up to another by chance.
constexpr std::int64_t least_total = 1000;

std::string place_of(const Line& line) {
  return line.number == 0 ? formatted("'{}'", line.quote)
                          : formatted("line {}, '{}'", line.number, line.quote);
}

bool says_total(const Line& line) {
  const std::string start = so::detail::lower_case(line.tokens.front().text);
  if (start.find("trainable") != std::string::npos && start.find('_') == std::string::npos)
    return true;
  return std::ranges::any_of(line.tokens, [](const Token& token) {
    std::string_view rest = token.text;
    while (!rest.empty()) {
      const std::string word = so::detail::lower_case(take_until(rest, " "));
      if (word == "total" || word == "totals" || word == "subtotal" || word == "sum") return true;
    }
    return false;
  });
}

bool gives(const Line& line, std::int64_t count) {
  return std::ranges::any_of(line.tokens,
                             [&](const Token& token) { return count_in(token) == count; });
}

class TableReader {
 public:
  TableReader(const std::vector<Line>& lines, bool has_header) {
    const RowReader reader(lines);
    for (const Line& line : lines) {
      const bool is_total = says_total(line) && !has_shape(line) && !has_dotted_name(line);
      entries_.push_back(
          {&line, is_total ? Row{} : reader.read(line), is_total ? Role::total : Role::tensor});
      if (!entries_.back().row.problem.empty()) entries_.back().role = Role::unread;

      if (has_header ||
          (entries_.back().role == Role::tensor && (has_shape(line) || has_dotted_name(line))))
        is_plain_ = false;
    }
    find_module_sums();
    find_unnamed_totals();
    check_unread(usual_layout(lines), has_header);
    check_totals();
  }

  Table result() && {
    for (Entry& entry : entries_) {
      if (entry.role != Role::tensor) continue;
      if (entry.row.is_frozen) table_.frozen.insert(entry.row.name);
      table_.tensors.emplace_back(std::move(entry.row.name), entry.row.shape);
    }
    if (table_.frozen.empty()) return std::move(table_);
    // A state_dict's tensors never require a gradient.
    const bool all = table_.frozen.size() == table_.tensors.size();
    table_.notes.push_back(all ? "the table marks no tensor as trainable, so all were taken to be"
                               : formatted("tensors that the table marks as not trainable were "
                                           "taken as frozen, such as '{}'",
                                           so::detail::shortened(*table_.frozen.begin())));
    if (all) table_.frozen.clear();
    return std::move(table_);
  }

 private:
  enum class Role : std::uint8_t { tensor, total, passed_over, unread };

  struct Entry {
    const Line* line;
    Row row;
    Role role;
  };

  static std::int64_t plus(std::int64_t sum, const Entry& entry) {
    return std::min(sum + (entry.role == Role::tensor ? entry.row.shape.elements() : 0),
                    2 * so::Shape::max_elements);
  }

  [[nodiscard]] std::int64_t sum() const {
    std::int64_t all = 0;
    for (const Entry& entry : entries_) all = plus(all, entry);
    return all;
  }

  void note(const Entry& entry, std::string_view text) {
    if (table_.notes.size() < max_notes)
      table_.notes.push_back(formatted("{}, {}", place_of(*entry.line), text));
  }

  /// A summary may give "encoder" the count of all of "encoder.*".
  void find_module_sums() {
    std::map<std::string_view, std::int64_t> sums;
    for (const Entry& entry : entries_) {
      if (entry.row.is_bare) sums[entry.row.name] = -1;
    }
    const auto for_parents = [&](std::string_view name, const auto& visit) {
      for (std::size_t end = name.find('.'); end != std::string_view::npos;
           end = name.find('.', end + 1)) {
        if (const auto found = sums.find(name.substr(0, end)); found != sums.end())
          visit(found->second);
      }
    };
    for (const Entry& entry : entries_)
      for_parents(entry.row.name, [](std::int64_t& sum) { sum = 0; });
    for (const Entry& entry : entries_) {
      if (entry.row.is_bare && sums[entry.row.name] >= 0) continue;
      for_parents(entry.row.name, [&](std::int64_t& sum) { sum = plus(sum, entry); });
    }
    for (Entry& entry : entries_) {
      if (entry.row.is_bare && sums[entry.row.name] == entry.row.shape.elements())
        entry.role = Role::passed_over;
    }
  }

  /// A line at either end, outside the dotted names, may be a title, or a total in any words.
  void find_unnamed_totals() {
    std::vector<Entry*> tensors;
    for (Entry& entry : entries_) {
      if (entry.role == Role::tensor) tensors.push_back(&entry);
    }
    if (tensors.size() < 2) return;
    const auto is_dotted_name = [](const Entry* entry) { return is_dotted(entry->row.name); };
    auto first = std::ranges::find_if(tensors, is_dotted_name);
    auto end = std::find_if(tensors.rbegin(), tensors.rend(), is_dotted_name).base();
    if (first == tensors.end())
      std::tie(first, end) = std::pair(tensors.begin() + 1, tensors.end() - 1);
    const bool has_capitals = std::ranges::all_of(
        tensors, [](const Entry* entry) { return is_capitalized(entry->row.name); });
    const std::int64_t all = sum();
    std::int64_t between = 0;
    for (auto entry = first; entry != end; ++entry) between = plus(between, **entry);
    const bool has_several = end - first > 1;
    const bool can_add_up = tensors.size() > 2;
    tensors.erase(first, end);
    for (Entry* entry : tensors) {
      const std::int64_t count = entry->row.shape.elements();
      const bool is_worded =
          (is_capitalized(entry->row.name) && !has_capitals) || says_total(*entry->line);
      const bool adds_up =
          can_add_up && (entry->row.shape.size() == 1 || says_total(*entry->line)) &&
          count >= least_total && (count == all - count || (has_several && count == between));
      if (adds_up && (is_worded || has_several)) {
        entry->role = Role::passed_over;
        if (!is_worded) note(*entry, "was passed over as a total");
      } else if (is_worded && entry->row.shape.size() == 1) {
        fail(
            "{}, may be a title, a total or a tensor. Start it with #, or write the tensor's name "
            "in lower case",
            place_of(*entry->line));
      }
    }
  }

  /// Only what does not look like a tensor may stand above or below the tensors, and nothing
  /// between.
  void check_unread(const Layout& usual, bool has_header) {
    const auto is_tensor = [](const Entry& entry) { return entry.role == Role::tensor; };
    const auto first = std::ranges::find_if(entries_, is_tensor);
    const auto end = std::find_if(entries_.rbegin(), entries_.rend(), is_tensor).base();
    const bool has_capitals = first != entries_.end() && is_capitalized(first->row.name);
    const std::int64_t all = sum();
    for (auto entry = entries_.begin(); entry != entries_.end(); ++entry) {
      if (entry->role != Role::unread) continue;
      const Line& line = *entry->line;
      const Token& start = line.tokens.front();
      const Layout layout = layout_of(line);
      // pandas gives the name of an index a line below the header, and Polars the columns' types.
      const bool is_more_header =
          start.kind == Kind::dtype ||
          (line.tokens.size() == 1 && heading_of(start.text) != Heading::other);
      const bool is_prose =
          has_header && entry < first
              ? is_more_header
              : (is_capitalized(start.text) && !has_capitals) || layout.words > usual.words + 1 ||
                    gives(line, all) || line.quote.starts_with('[') ||
                    (layout.numerics == 0 && (entry < first || start.heading == Heading::dtype));
      const bool names_a_tensor =
          has_dotted_name(line) && layout.words <= usual.words + 1 && !is_capitalized(start.text);
      const bool has_number =
          std::ranges::any_of(line.tokens, [](const Token& token) { return count_in(token) > 0; });
      if (!is_prose || line.number == 0 || names_a_tensor || has_shape(line) ||
          (entry > first && entry < end) ||
          (is_plain_ && std::ranges::any_of(line.quote, is_digit))) {
        fail<so::FileError>("{}: {}. Start the line with # if it is no tensor", place_of(line),
                            entry->row.problem);
      }
      if (has_number && !gives(line, all)) note(*entry, "was passed over as no tensor");
    }
  }

  /// A total that is off may show that lines are missing.
  void check_totals() {
    const std::int64_t all = sum();
    std::int64_t section = 0;
    for (const Entry& entry : entries_) {
      section = plus(section, entry);
      if (entry.role != Role::total) continue;
      const auto& tokens = entry.line->tokens;
      if (!gives(*entry.line, all) && !gives(*entry.line, section) &&
          std::ranges::any_of(tokens, [](const Token& token) { return count_in(token) > 0; })) {
        note(entry,
             formatted("was passed over as a total, though the tensors have {} elements", all));
      }
      section = 0;
    }
  }

  std::vector<Entry> entries_;
  /// With no header, written shape or dotted name, it could be any text.
  bool is_plain_ = true;
  Table table_;
};

}  // namespace
}  // namespace table

Table parse_table(std::string_view text) {
  if (const auto items = table::json_items(text)) return table::TableReader(*items, true).result();
  try {
    std::vector<table::Line> lines = table::split_lines(text);
    const bool has_header = table::take_header(lines);
    return table::TableReader(lines, has_header).result();
  } catch (const so::FileError& error) {
    so::detail::fail<so::FileError>("{}{}", error.what(), table::json_hint(text));
  }
}

}  // namespace command
