#pragma once

// What a checkpoint holds, and in which files. docs/checkpoint-format.md describes the text.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardopt/detail/checkpoint/file_record.hpp"
#include "shardopt/detail/checkpoint/safetensors.hpp"
#include "shardopt/detail/checkpoint/save_order.hpp"
#include "shardopt/detail/checkpoint/slice_map.hpp"
#include "shardopt/detail/engine/loss_scaler.hpp"
#include "shardopt/detail/state/codec.hpp"

namespace shardopt::detail::checkpoint {

inline constexpr std::int64_t format_version = 3;
inline constexpr std::int64_t max_state_bytes = std::int64_t{1} << 30U;

/// The tensor that holds the trainer's own bytes.
inline constexpr std::string_view state_tensor = "state";
/// Before the name of each of `SaveOptions::arrays`.
inline constexpr std::string_view array_prefix = "array/";
/// Before the name of each of a module's buffers.
inline constexpr std::string_view buffer_prefix = "buffer/";

/// The elements of a tensor that one file holds.
struct Piece {
  std::size_t file = 0;
  Range elements;
  /// Unless null, they are here in memory, and in no file.
  const std::byte* data = nullptr;
  /// The slice in which `elements` count.
  SliceMap of{};
};

/// Where one array of numbers lies: each file of `pieces` has its part under the name `tensor`.
struct StoredArray {
  std::string tensor;
  std::string dtype;
  std::span<const Piece> pieces;
  /// The elements that share one value.
  std::int64_t span = 1;

  [[nodiscard]] Range values(Range elements) const {
    return {divide_up(elements.begin, span), divide_up(elements.end, span)};
  }
};

struct SavedRule {
  std::string name;
  /// Those of its moments.
  std::vector<SlotArray> slots{};

  bool operator==(const SavedRule&) const = default;
};

struct SavedParam {
  std::string name;
  Shape shape;
  std::vector<std::string> aliases{};
  bool frozen = false;
  std::int64_t steps = 0;
  /// In order. None for a frozen parameter that was left out.
  std::vector<Piece> pieces{};
  /// Its index in the manifest, unless it is frozen.
  std::size_t rule = 0;
  /// Which part of the model has it, and whether the others' of this name are copies.
  int part = 0;
  bool replicated = false;
  /// Of a frozen one's values, unless they are in the manifest's `precision`.
  std::optional<DType> type{};
  std::optional<Slice> slice{};

  [[nodiscard]] bool is_integer() const { return type && shardopt::is_integer(*type); }

  [[nodiscard]] bool is_left_out() const { return pieces.empty() && shape.elements() > 0; }
};

struct Manifest {
  std::int64_t version = format_version;
  SaveOrder order{};
  std::int64_t step = 0;
  std::int64_t skips = 0;
  bool has_ema = false;
  std::int64_t ema_steps = 0;
  /// The compute type.
  DType precision = DType::fp32;
  std::optional<DynamicLossScale> loss_scale{};
  std::vector<SavedRule> rules{};
  std::vector<SavedParam> params{};
  /// By part of the model, and in each by rank.
  std::vector<FileRecord> files{};
  int parts = 1;
  /// How many parts a reader has made one.
  int joined = 1;
  /// Only rank 0's file has it.
  Saver saver{};

  /// The index of a rule, which is added if it is new.
  std::size_t index_of(const SavedRule& rule) {
    if (std::ranges::find(rules, rule) == rules.end()) rules.push_back(rule);
    return static_cast<std::size_t>(std::ranges::find(rules, rule) - rules.begin());
  }

  /// A parameter's master weight or its average or, if it was frozen, its weight.
  [[nodiscard]] StoredArray weight(const SavedParam& param, bool ema = false) const {
    const std::string_view trainable = ema ? slot::ema : slot::master;
    return {formatted("{}/{}", param.frozen ? "frozen" : trainable, param.name),
            std::string(dtype_name(param.frozen ? param.type.value_or(precision) : DType::fp32)),
            param.pieces};
  }

  /// One of the slots of a trainable parameter's rule. The number keeps any name from clashing.
  [[nodiscard]] StoredArray moment(const SavedParam& param, std::size_t index) const {
    const SlotArray& slot = rules[param.rule].slots[index];
    return {
        formatted("{}{}/{}", version == 1 ? "" : formatted("{}.", index), slot.name, param.name),
        slot.value_bytes == 1 ? "U8" : "F32", param.pieces, slot.span};
  }
};

}  // namespace shardopt::detail::checkpoint
