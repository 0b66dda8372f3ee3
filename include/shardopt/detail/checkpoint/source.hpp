#pragma once

// What the Loader loads from: a checkpoint, a file of weights, or another optimizer's state.

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardopt/detail/checkpoint/manifest.hpp"
#include "shardopt/detail/engine/buffers.hpp"

namespace shardopt::detail::checkpoint {

class FileSet;

/// Its arrays borrow their pieces.
struct SourceParam {
  struct Moment {
    SlotArray slot;
    StoredArray array;
  };

  /// The source's own name for it, and the other names of a tied weight.
  std::string name;
  std::vector<std::string> aliases{};
  std::vector<std::int64_t> shape{};
  /// As safetensors names it.
  std::string dtype = "F32";
  std::optional<StoredArray> weight{};
  std::optional<StoredArray> ema{};

  /// Whether it was trained, and has the rest.
  bool has_state = false;
  /// The moments are stored as this rule stores them. With none, they are plain numbers.
  std::string rule{};
  std::vector<Moment> moments{};
  std::int64_t updates = 0;
};

struct Source {
  enum class Kind : std::uint8_t {
    /// It replaces only the weights that it has, and may have others too.
    weights,
    /// It has the model's parameters and buffers and no others, with values that an optimizer held.
    checkpoint,
    /// It has the model's trained parameters, or with no weights the moments of some.
    imported,
  };

  Kind kind = Kind::weights;
  /// For messages.
  std::string origin;
  std::vector<SourceParam> params{};
  FileSet* files = nullptr;
  /// Those whose names are wanted, and perhaps others. Throws FileError if they are damaged.
  std::function<BufferMap(const std::function<bool(const std::string&)>& wanted)> read_buffers{};
  /// Formats 1 and 2 have no parameter that is an integer, or that an adapter keeps as a buffer.
  bool has_only_floats = false;
};

/// It borrows from `manifest`.
inline Source source_of(const Manifest& manifest, std::string origin) {
  Source source{Source::Kind::checkpoint, std::move(origin)};
  source.has_only_floats = manifest.version < 3;
  for (const SavedParam& saved : manifest.params) {
    const StoredArray weight = manifest.weight(saved);
    SourceParam& param = source.params.emplace_back(SourceParam{
        saved.name, saved.aliases, {saved.shape.begin(), saved.shape.end()}, weight.dtype});
    if (!saved.is_left_out()) param.weight = weight;
    if (saved.frozen) continue;
    if (manifest.has_ema) param.ema = manifest.weight(saved, true);
    const SavedRule& rule = manifest.rules[saved.rule];
    param.has_state = true;
    param.rule = rule.name;
    param.updates = saved.steps;
    for (std::size_t slot = 0; slot < rule.slots.size(); ++slot)
      param.moments.push_back({rule.slots[slot], manifest.moment(saved, slot)});
  }
  return source;
}

}  // namespace shardopt::detail::checkpoint
