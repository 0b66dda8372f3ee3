// Tensor and pipeline parallelism. The ranks form a grid: each row is the group of one optimizer,
// which trains one part of the model, and each column is an `Options::model_parallel`. What all
// must know goes first along the rows, and then along the columns.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/detail/comm/together.hpp"
#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// One rank's column. With no model parallelism there is one part, and nothing is exchanged. The
/// members that take a Call are collective over the grid.
class ModelParts {
 public:
  /// Collective. Throws UsageError if the ranks form no grid, or the parts do not fit together.
  explicit ModelParts(const RankContext& context)
      : context_(context), is_counted_(context.layout.params.size(), true) {
    const OptionalGroup& given = context.options.model_parallel;
    if (!given || given->size() == 1) return;
    column_ = given->process_group().get();
    has_failed_.resize(static_cast<std::size_t>(count()));
    const Call set_up("Optimizer");
    require_same_on_all_ranks(context.group(), set_up, formatted("part {}\n", own()), not_a_grid);
    detail::together<UsageError>(context.group(), set_up, [&] {
      require_same_on_all_ranks(*column_, set_up,
                                formatted("place {} of {}\n", context.rank, context.world_size),
                                not_a_grid);
      require_same_on_all_ranks(*column_, set_up, shared_options(),
                                "the parts of the model differ");
      choose_counted(set_up);
    });
    number_ = column_->number_next_optimizer();
  }

  [[nodiscard]] int count() const { return column_ != nullptr ? column_->size() : 1; }
  [[nodiscard]] int own() const { return column_ != nullptr ? column_->rank() : 0; }

  // The grid's ranks, numbered part by part.
  [[nodiscard]] int rank() const { return (own() * context_.world_size) + context_.rank; }
  [[nodiscard]] int ranks() const { return count() * context_.world_size; }

  /// For messages: the rank of this column that holds a part.
  [[nodiscard]] int world_rank(int part) const { return column_->world_rank(part); }

  /// By parameter: false for a replicated one that an earlier part has too.
  [[nodiscard]] const std::vector<bool>& is_counted() const { return is_counted_; }

  /// Whether any part has a replicated parameter.
  [[nodiscard]] bool has_replicas() const { return has_replicas_; }

  /// Each part's value. `all` has room for them.
  template <class T>
  void all_gather(const Call& call, const T& mine, std::vector<T>& all) const {
    if (column_ == nullptr) return void(all.front() = mine);
    column_->all_gather(call.on_optimizer(number_), std::as_bytes(std::span(&mine, 1)),
                        std::as_writable_bytes(std::span(all)));
  }

  /// The text of that part's rank in this column.
  [[nodiscard]] std::string text_of(int part, const Call& call, std::string text) const {
    if (column_ == nullptr) return text;
    return broadcast_text(*column_, call.on_optimizer(number_), std::move(text), part);
  }

  /// The same for a list of names, none of which holds a NUL.
  [[nodiscard]] std::vector<std::string> names_of(int part, const Call& call,
                                                  const std::vector<std::string>& mine) const {
    std::string text;
    for (const std::string& name : mine) (text += name) += '\0';
    std::istringstream theirs(text_of(part, call, std::move(text)));
    std::vector<std::string> names;
    for (std::string name; std::getline(theirs, name, '\0');) names.push_back(name);
    return names;
  }

  /// The text of the grid's first rank.
  [[nodiscard]] std::string broadcast(const Call& call, std::string text) const {
    return broadcast_text(context_.group(), call, text_of(0, call, std::move(text)), 0);
  }

  /// Runs `body`, which throws an E on all ranks of its part or on none. All parts then throw it.
  /// Unless one does, it allocates nothing.
  template <class E, class Body>
  void in_all_parts(const Call& call, const Body& body) const {
    if (column_ == nullptr) return body();
    std::string message;
    context_.group().failing_together([&] {
      try {
        body();
      } catch (const E& error) {
        message = error.what();
      }
    });
    all_gather(call, message.empty() ? '\0' : '\1', has_failed_);
    for (int part = count() - 1; part >= 0; --part) {
      if (has_failed_[static_cast<std::size_t>(part)] != 0)
        throw E(text_of(part, call, std::move(message)));
    }
  }

  /// As the function of this name, over the grid.
  template <class E, class Body>
  void together(const Call& call, const Body& body) const {
    in_all_parts<E>(call, [&] { detail::together<E>(context_.group(), call, body); });
  }

  /// The same, but it returns the error's message.
  template <class E, class Body>
  [[nodiscard]] std::optional<std::string> try_together(const Call& call, const Body& body) const {
    try {
      together<E>(call, body);
    } catch (const E& error) {
      return error.what();
    }
    return std::nullopt;
  }

 private:
  static constexpr std::string_view not_a_grid =
      "model_parallel must have one rank of each part of the model, all with the same place in "
      "their optimizer's group. A rank's part is its place in model_parallel, and must be the same "
      "throughout its optimizer's group";

  /// Those on which a step's outcome and a checkpoint depend.
  [[nodiscard]] std::string shared_options() const {
    std::string text = formatted("precision {}\n", to_string(context_.policies.compute));
    for_each_option(context_.options, [&](std::string_view name, const auto& value,
                                          const OptionRule& /*rule*/) {
      for (const std::string_view start :
           {"max_grad_norm", "accumulation_steps", "loss_scale", "max_consecutive_skips", "ema"}) {
        if (name.starts_with(start)) text += formatted("{} = {}\n", name, value);
      }
    });
    return text;
  }

  /// Each part tells the others its replicated names, and what they stand for.
  void choose_counted(const Call& call) {
    const Model& model = context_.model;
    const auto kind_of = [&](ParamId param) {
      const ParamOptions& options = model.options(param);
      return formatted("{}{}{}", to_string(model.shape(param)), options.frozen ? ", frozen" : "",
                       options.replicated ? ", replicated" : "");
    };
    std::vector<std::string> mine;
    for (const ParamId param : model.params()) {
      if (model.options(param).replicated)
        mine.insert(mine.end(), {model.name(param), kind_of(param)});
    }
    std::string fault;
    for (int part = 0; part < count(); ++part) {
      const std::vector<std::string> theirs = names_of(part, call, mine);
      has_replicas_ = has_replicas_ || !theirs.empty();
      for (std::size_t i = 0; i + 1 < theirs.size(); i += 2) {
        const std::string& name = theirs[i];
        const std::string& kind = theirs[i + 1];
        const std::optional<ParamId> param = model.find(name);
        if (!param) continue;
        if (part < own()) is_counted_[param->index()] = false;
        if (kind == kind_of(*param)) continue;
        fault = formatted("the parts of the model differ: '{}' is {} on rank {}, but {} on rank {}",
                          name, kind, world_rank(part), kind_of(*param), world_rank(own()));
      }
    }
    detail::together<UsageError>(*column_, call, [&] {
      if (!fault.empty()) throw UsageError(fault);
    });
  }

  const RankContext& context_;
  ProcessGroup* column_ = nullptr;
  std::int64_t number_ = 0;
  std::vector<bool> is_counted_;
  bool has_replicas_ = false;
  mutable std::vector<char> has_failed_;
};

}  // namespace shardopt::detail
