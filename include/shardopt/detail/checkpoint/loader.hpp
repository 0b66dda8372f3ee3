#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/model_match.hpp"
#include "shardopt/detail/checkpoint/reader.hpp"
#include "shardopt/detail/device/cpu/float_mode.hpp"

namespace shardopt::detail::checkpoint {

/// One rank's share of loading from any Source. Call its members in order, each on all ranks before
/// the next on any. Nothing that is set changes before `load`.
class Loader {
 public:
  /// Throws FileError, after `headline`, if the names, shapes or rules do not fit the model.
  Loader(StateDict& state, Source source, MatchOptions options, std::string_view headline)
      : state_(state),
        source_(std::move(source)),
        options_(std::move(options)),
        match_(list_params(state.context.model), source_, options_),
        copier_(state.context.device()),
        module_(state.buffers.lock()) {
    for (std::size_t param = 0; param < match_.pairs.size(); ++param) require_usable(param);
    const bool may_rename = source_.kind == Source::Kind::weights;
    match_.mismatches.throw_if_any(formatted("{}{}", headline, may_rename ? match_.advice() : ""));
    for (std::size_t param = 0; param < match_.pairs.size(); ++param) {
      if (has_moments(param)) moments_of(param);
    }
  }
  Loader(const Loader&) = delete;
  Loader& operator=(const Loader&) = delete;

  [[nodiscard]] const ModelMatch& match() const { return match_; }
  // Once verified: the module's buffers that stay as they are, and the source's that are loaded and
  // that are not.
  std::vector<std::string> missing_buffers;
  Names loaded_buffers;
  std::vector<std::string> unused_buffers;

  /// Null for a parameter that the source lacks.
  [[nodiscard]] const SourceParam* source_of(std::size_t param) const {
    return match_.pairs[param].empty() ? nullptr : match_.pairs[param].front().param;
  }

  /// Reads all, and what else `reader` wants. Throws FileError for damage. To save a second pass it
  /// fills the parameters that are not set, which stay so until `load`.
  void verify(Reader reader) {
    WeightCheck check = state_.weight_check();
    for (std::size_t param = 0; param < match_.pairs.size(); ++param) {
      const bool is_trusted = source_.kind == Source::Kind::checkpoint &&
                              state_.context.layout.segment_of(param).type != DType::fp16;
      want_weight(reader, param, [&, param, is_trusted](const Values& values) {
        if (!is_trusted && fault_.empty()) fault_ = check(param, values);
        if (!state_.is_set(param)) store_weight(param, values);
      });
      want_state(reader, param, false);
    }
    reader.load();
    if (module_ && source_.read_buffers) choose_buffers();
  }

  /// Throws FileError if the values or the buffers do not fit this job.
  void require_fit() const {
    if (!fault_.empty()) fail<FileError>("from '{}', {}", source_.origin, fault_);
    buffer_mismatches_.throw_if_any(
        formatted("the buffers differ from those in '{}'. To load the others, pass .allow_missing",
                  source_.origin));
  }

  /// Collective.
  void load(const Call& call) {
    const bool has_state = source_.kind != Source::Kind::weights;
    state_.context.group().failing_together([&] {
      const DefaultFloatMode ieee;
      Reader reader(source_.files);
      for (std::size_t param = 0; param < match_.pairs.size(); ++param) {
        if (state_.is_set(param)) {
          want_weight(reader, param,
                      [&, param](const Values& values) { store_weight(param, values); });
        }
        want_state(reader, param, true);
        if (has_state && !state_.is_frozen(param) && !has_moments(param)) start_training(param);
      }
      reader.load();
      if (module_) module_->write(buffers_);
    });
    state_.publish(call);
    for (std::size_t param = 0; param < match_.pairs.size(); ++param) {
      const SourceParam* given = source_of(param);
      if (given != nullptr && given->weight) state_.mark_set(param);
      if (has_state) state_.counts.by_param[param] = has_moments(param) ? given->updates : 0;
    }
  }

 private:
  struct Moment {
    const StoredArray* stored;
    const Slot* slot;
    const Slot::Array* array;
  };

  /// What the model has of the source's tensor.
  [[nodiscard]] SliceMap slice_of(std::size_t param, const SourceParam& given) const {
    const Model& model = state_.context.model;
    const Shape& shape = model.shape(model.params()[param]);
    const std::optional<Slice>& slice = model.options(model.params()[param]).slice;
    return slice && !std::ranges::equal(given.shape, shape) ? SliceMap::of(shape, *slice)
                                                            : SliceMap{};
  }

  /// Whether the parameter is trained, and was in the source.
  [[nodiscard]] bool has_moments(std::size_t param) const {
    return !state_.is_frozen(param) && source_of(param) != nullptr && source_of(param)->has_state;
  }

  /// Format 1 has only one array of that name, which a rule's moment may have taken.
  [[nodiscard]] bool has_ema(std::size_t param) const {
    if (!state_.context.has_ema() || !has_moments(param) || !source_of(param)->ema) return false;
    return std::ranges::none_of(moments_of(param), [&](const Moment& each) {
      return each.stored->tensor == source_of(param)->ema->tensor;
    });
  }

  /// Throws FileError if the source has another rule's.
  std::vector<Moment> moments_of(std::size_t param) const {  // NOLINT(*-nodiscard)
    const SourceParam& given = *source_of(param);
    std::vector<Moment> moments;
    bool fits = given.rule.empty() || given.rule == state_.rule(param);
    for (const Slot& slot : state_.slots(param)) {
      for (const Slot::Array& array : slot.arrays) {
        if (slot.follows_weight() || (given.rule.empty() && &array != &slot.arrays.front()))
          continue;
        // Two moments may have one name.
        const auto found =
            std::ranges::find_if(given.moments, [&](const SourceParam::Moment& each) {
              return (given.rule.empty() ? each.slot.name == slot.name : each.slot == array) &&
                     std::ranges::count(moments, &each.array, &Moment::stored) == 0;
            });
        fits = fits && found != given.moments.end();
        if (fits) moments.push_back({&found->array, &slot, &array});
      }
    }
    if (fits && (!given.rule.empty() || moments.size() == given.moments.size())) return moments;
    std::string names;
    for (const SourceParam::Moment& each : given.moments)
      names += formatted(" '{}'", each.slot.name);
    fail<FileError>(
        "'{}' has the moments{}, not those of this optimizer's {}, for '{}'{}", source_.origin,
        shortened(given.rule.empty() ? names : " of the rule " + given.rule), state_.rule(param),
        shortened(given.name),
        given.rule.empty() ? "" : ". To take only its weights, give it to load_weights");
  }

  void require_usable(std::size_t param) {
    const std::vector<ModelMatch::Pair>& pairs = match_.pairs[param];
    if (pairs.empty()) return;
    const auto& [name, first] = pairs.front();
    const Shape& shape = state_.context.model.shape(state_.context.model.params()[param]);
    if (Shape(first->shape).elements() < shape.elements() && !state_.is_set(param)) {
      match_.mismatches.add(formatted(
          "'{}' has only {} of the model's {} rows, and the others were never set. Call set_weight "
          "or initialize on it first",
          name, first->shape[0], shape[0]));
    }
    const auto is_cut_otherwise = [own = slice_of(param, *first)](const Piece& piece) {
      return piece.of != own && !piece.of.is_beside(own);
    };
    for (const SourceParam::Moment& moment : first->moments) {
      if (has_moments(param) && moment.slot.span > 1 &&
          std::ranges::any_of(moment.array.pieces, is_cut_otherwise)) {
        return match_.mismatches.add(formatted(
            "'{}' has 8-bit moments, which resume only in the slices that saved them", name));
      }
    }
    for (const auto& [other_name, other] : std::span(pairs).subspan(1)) {
      if (digest(param, *other) == digest(param, *first)) continue;
      match_.mismatches.add(
          other_name == name
              ? formatted("rename gives two different tensors the name '{}'", name)
              : formatted("'{}' and '{}' differ, but the model ties them", name, other_name));
    }
  }

  /// Of this rank's values, whatever their type and in whatever parts they come.
  [[nodiscard]] std::uint64_t digest(std::size_t param, const SourceParam& given) const {
    std::uint64_t sum = 0;
    Converter convert;
    Reader reader(source_.files);
    if (!given.weight) return sum;
    reader.want_values(
        *given.weight, state_.elements(param),
        [&](const Values& values) {
          const std::byte* floats = convert(values, DType::fp32).data;
          for (std::int64_t i = 0; i < values.elements.size(); ++i) {
            sum +=
                hash({floats + (4 * i), 4}, static_cast<std::uint64_t>(values.elements.begin + i));
          }
        },
        slice_of(param, given));
    reader.load();
    return sum;
  }

  /// Only the elements whose master weight this rank holds.
  void want_weight(Reader& reader, std::size_t param, const Reader::Consumer& consume) const {
    if (const SourceParam* given = source_of(param); given != nullptr && given->weight)
      reader.want_values(*given->weight, state_.elements(param), consume, slice_of(param, *given));
  }
  void store_weight(std::size_t param, const Values& values) {
    state_.assign(copier_, param, values, !has_ema(param));
  }

  void want_state(Reader& reader, std::size_t param, bool stores) {
    if (!has_moments(param)) return;
    std::vector<Moment> moments = moments_of(param);
    if (has_ema(param)) {
      const Slot& ema = state_.slots(param)[Slot::Role::ema];
      moments.push_back({&*source_of(param)->ema, &ema, &ema.arrays.front()});
    }
    for (const Moment& moment : moments) {
      if (source_of(param)->rule.empty()) {
        want_numbers(reader, param, moment, stores);
        continue;
      }
      reader.want(
          *moment.stored, state_.elements(param),
          [=, this](std::int64_t first, std::span<const std::byte> bytes) {
            if (!stores) return;
            copier_.copy(
                state_.slots(param).address(*moment.array, param, first * moment.array->span),
                bytes.data(), std::ssize(bytes));
          },
          slice_of(param, *source_of(param)));
    }
  }

  /// A slot may be coded in blocks, at which the source's pieces need not end.
  void want_numbers(Reader& reader, std::size_t param, const Moment& moment, bool stores) {
    const Range own = state_.elements(param);
    reader.want_values(
        *moment.stored, own,
        [=, this](const Values& values) {
          const std::size_t before = numbers_.size();
          numbers_.resize(before + static_cast<std::size_t>(values.elements.size()));
          convert(numbers_.data() + before, DType::fp32, values);
          if (values.elements.end < own.end) return;
          if (stores) state_.assign(*moment.slot, param, own.begin, numbers_);
          if (!stores && fault_.empty())
            fault_ = state_.fault_in(*moment.slot, param, own.begin, numbers_);
          numbers_.clear();
        },
        slice_of(param, *source_of(param)));
  }

  /// Many files of weights lack their model's buffers, which are then tables that it computes.
  void choose_buffers() {
    const bool is_whole = source_.kind == Source::Kind::checkpoint;
    const auto differs = [&](const std::string& name, std::string_view how) {
      if (!options_.allow_missing)
        buffer_mismatches_.add(formatted("'{}' {}", shortened(name), how));
    };
    const auto in_model = [&](const std::string& name) {
      return options_.prefix + options_.renamed(name);
    };
    const BufferMap own = module_->read();
    Names misfits;
    for (auto& [name, buffer] : source_.read_buffers(
             [&](const std::string& each) { return own.contains(in_model(each)); })) {
      const auto found = own.find(in_model(name));
      if (found == own.end()) {
        unused_buffers.push_back(name);
        if (is_whole) differs(name, "is not in the module");
      } else if (found->second.shape != buffer.shape ||
                 (is_whole && found->second.dtype != buffer.dtype)) {
        misfits.insert(found->first);
        differs(name, "was saved with another shape or type");
      } else if (buffers_.emplace(found->first, std::move(buffer)).second) {
        loaded_buffers.insert(name);
      }
    }
    for (const auto& [name, buffer] : own) {
      if (!name.starts_with(options_.prefix) || buffers_.contains(name)) continue;
      missing_buffers.push_back(name);
      const bool may_lack = !is_whole || (source_.has_only_floats && buffer.is_parameter);
      if (!may_lack && !misfits.contains(name)) differs(name, "is not in the checkpoint");
    }
  }

  /// The moments start at 0, and the EMA from the master weight.
  void start_training(std::size_t param) {
    const Range elements = state_.elements(param);
    if (elements.empty()) return;
    const SlotTable& slots = state_.slots(param);
    for (const Slot::Array* array : moment_arrays(state_, param))
      copier_.zero(slots.address(*array, param, elements.begin), array->bytes(elements.size()));
    if (!state_.context.has_ema() || source_.kind != Source::Kind::checkpoint) return;
    const ChunkFunction read_master = state_.reader(slots[Slot::Role::master], param);
    for_each_chunk(elements, [&](std::int64_t first, std::span<float> values) {
      read_master(first, values);
      copier_.store(slots.local(slots[Slot::Role::ema].arrays.front(), param),
                    Values::of(first, values));
    });
  }

  StateDict& state_;
  Source source_;
  MatchOptions options_;
  ModelMatch match_;
  HostCopier copier_;
  std::shared_ptr<ModuleBuffers> module_;
  BufferMap buffers_;
  Mismatches buffer_mismatches_;
  /// The first value that cannot be loaded.
  std::string fault_;
  std::vector<float> numbers_;
};

}  // namespace shardopt::detail::checkpoint
