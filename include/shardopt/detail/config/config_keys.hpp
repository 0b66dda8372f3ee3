#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <functional>
#include <numeric>
#include <set>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardopt/config_values.hpp"
#include "shardopt/detail/config/scalars.hpp"

namespace shardopt::detail::config {

inline void warn(Config& config, const std::string& note) {
  config.notes.push_back(note);
  config.warnings.push_back(note);
}

/// Levenshtein's.
inline std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j < row.size(); ++j) {
      const std::size_t best =
          std::min({row[j] + 1, row[j - 1] + 1, diagonal + (letter == b[j - 1] ? 0 : 1)});
      diagonal = std::exchange(row[j], best);
    }
  }
  return row.back();
}

inline bool is_within(std::string_view key, std::string_view section) {
  return key.starts_with(section) && key.size() > section.size() && key[section.size()] == '.';
}

inline std::string_view last_part(std::string_view key) {
  return key.substr(key.rfind('.') + 1);
}  // npos + 1 is 0

/// The entries of one or more files. It remembers which keys were asked for, so that whatever is
/// left can be reported, and no list of the keys that are honoured can fall out of date.
class ConfigKeys {
 public:
  explicit ConfigKeys(std::vector<Entry> entries = {}) : entries_(std::move(entries)) {}

  [[nodiscard]] const std::vector<Entry>& entries() const { return entries_; }
  void add(Entry entry) { entries_.push_back(std::move(entry)); }

  [[nodiscard]] const Entry* first_in(std::string_view section) const {
    const auto found = std::ranges::find_if(
        entries_, [&](const Entry& entry) { return is_within(entry.key, section); });
    return found == entries_.end() ? nullptr : &*found;
  }

  /// Gives a key, or all of a section, today's name. Returns the source of one that had the old.
  std::string rename(std::string_view from, std::string_view to, bool section = false) {
    std::string source;
    for (Entry& entry : entries_) {
      if (entry.key != from && !(section && is_within(entry.key, from))) continue;
      entry.key.replace(0, from.size(), to);
      source = entry.source;
    }
    return source;
  }

  /// Several entries may have one key: from two files, or under an old name.
  std::vector<Entry> all(std::string_view key) {
    asked_.emplace(key);
    std::vector<Entry> found;
    for (const Entry& entry : entries_) {
      if (entry.key == key) found.push_back(entry);
    }
    return found;
  }

  /// The items of a list of scalars.
  std::vector<Entry> items(std::string_view key) {
    std::vector<Entry> found;
    for (const Entry& entry : entries_) {
      if (entry.key == formatted("{}.{}", key, found.size()))
        asked_.insert(found.emplace_back(entry).key);
    }
    return found;
  }

  /// What the files say. Throws if they disagree; "auto" agrees with anything.
  template <class Parse>
  auto get(std::string_view key, const Parse& parse) {
    if (const Entry* inner = first_in(key))
      fail<FileError>("{}: {} must be one value, not a list or a section", inner->source, key);
    Setting<std::invoke_result_t<Parse, const Entry&>> setting;
    std::string text;
    for (const Entry& entry : all(key)) {
      if (is_auto(entry)) {
        if (!setting.value) setting = {{}, Origin::automatic, entry.source};
      } else if (!setting.value) {
        setting = {parse(entry), Origin::file, entry.source};
        text = entry.text;
      } else if (parse(entry) != *setting.value) {
        fail<FileError>("{} is {}, but {} is {}. Make them agree, or remove one", setting.source,
                        text, entry.source, entry.text);
      }
    }
    return setting;
  }

  /// Notes on all that was not asked for. `inert` are keys and sections that `tool` knows, and
  /// `is_checked` tells where it refuses any other.
  void report_rest(std::span<const std::string_view> inert, Config& config, std::string_view tool,
                   bool (*is_checked)(std::string_view key)) const {
    std::vector<std::string_view> known(asked_.begin(), asked_.end());
    known.insert(known.end(), inert.begin(), inert.end());
    std::set<std::string_view> idle;
    for (const Entry& entry : entries_) {
      if (asked_.contains(entry.key)) continue;
      const auto covers = [&](std::string_view key) {
        return entry.key == key || is_within(entry.key, key);
      };
      if (const auto found = std::ranges::find_if(inert, covers); found != inert.end()) {
        idle.insert(*found);
      } else {
        require_no_section(entry);
        const std::string hint = suggestion(entry.key, known);
        warn(config,
             formatted("{} is not known, and has no effect{}{}", entry.source, hint,
                       is_checked(entry.key) ? formatted(" ({} would refuse it)", tool) : ""));
      }
    }
    std::string list;
    for (const std::string_view key : idle)
      list += formatted("{}{}", list.empty() ? "" : ", ", key);
    if (!list.empty()) config.notes.push_back("these keys have no effect here: " + list);
  }

 private:
  void require_no_section(const Entry& entry) const {
    for (const std::string& key : asked_) {
      if (is_within(key, entry.key))
        refuse(entry, formatted("but must be a section, with keys such as {}", key));
    }
  }

  /// A key that is nearly the same, or that is the same in another section.
  static std::string suggestion(std::string_view key, const std::vector<std::string_view>& known) {
    constexpr std::size_t too_far = 4;
    std::pair<std::size_t, std::string_view> best(too_far, "");
    for (const std::string_view candidate : known) {
      if (key.size() < candidate.size() + too_far)
        best = std::min(best, {edit_distance(key, candidate), candidate});
      if (last_part(key).size() > 1 && last_part(key) == last_part(candidate) &&
          last_part(key) != "enabled") {
        best = std::min(best, {too_far - 1, candidate});
      }
    }
    return best.second.empty() ? "" : formatted(". Did you mean {}?", best.second);
  }

  std::vector<Entry> entries_;
  std::set<std::string, std::less<>> asked_;
};

}  // namespace shardopt::detail::config
