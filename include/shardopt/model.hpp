#pragma once

#include <atomic>
#include <compare>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/base/require.hpp"
#include "shardopt/detail/layout/row_blocks.hpp"
#include "shardopt/numbers.hpp"
#include "shardopt/shape.hpp"

namespace shardopt {

/// Names a unit or a parameter of one Model and of its copies. Any other model rejects it.
template <class Tag>
class Id {
 public:
  Id() = default;

  /// The position in the order of declaration, from 0.
  [[nodiscard]] std::size_t index() const { return index_; }
  auto operator<=>(const Id&) const = default;

 private:
  friend class Model;

  explicit Id(std::size_t index) : index_(index), serial_(++last_serial) {}

  static inline std::atomic<std::uint64_t> last_serial{0};
  std::size_t index_ = 0;
  std::uint64_t serial_ = 0;
};

using UnitId = Id<struct UnitTag>;
using ParamId = Id<struct ParamTag>;

/// What one part of a model has of a tensor that tensor parallelism has cut.
struct Slice {
  std::size_t dimension = 0;
  /// In that dimension: the first index that the part has, and the size of the whole tensor.
  std::int64_t first = 0;
  std::int64_t whole = 0;

  [[nodiscard]] bool fits(const Shape& own) const {
    return dimension < own.size() && first >= 0 && first <= whole &&
           own[dimension] <= whole - first;
  }
};

struct ParamOptions {
  /// Replaces the weight decay of its group, or of `Options::adam`.
  std::optional<double> weight_decay{};
  /// Multiplies the learning rate for this parameter.
  double lr_scale = 1.0;
  /// A frozen parameter has no gradient, master weight or moments.
  bool frozen = false;
  /// Its name in `Options::groups`.
  std::optional<std::string> group{};

  /// For Muon: the tensor is this many matrices, one below the other, as fused QKV is 3. A shape
  /// of three or more dimensions loses the first ones that this uses up, as that of stacked
  /// experts.
  std::int64_t row_blocks = 1;
  /// The same for matrices of different heights: the rows of each.
  std::vector<std::int64_t> row_splits{};
  /// With `Options::model_parallel`: the parts that have a parameter of this name hold copies of
  /// one tensor, and give it the same gradient. It counts once in the norm.
  bool replicated = false;

  /// The type in which it is held, gathered and shown, in place of the compute type. A norm or a
  /// router can so stay fp32. Only a frozen parameter can be an integer.
  std::optional<DType> type{};
  /// For a frozen parameter of 16 bits: also keeps its fp32 values, sharded and in host memory.
  /// `master_weight`, checkpoints and exports then give it unrounded.
  bool keeps_master = false;
  /// With `Options::model_parallel`. A checkpoint then resumes on any number of parts, and a part
  /// can load its slice from a file of whole weights.
  std::optional<Slice> slice{};
};

/// The names and shapes of the parameters, grouped in units. Holds no weights.
/// Every member is local to the caller, and throws UsageError for a bad name, value or id.
class Model {
 public:
  /// A unit is what is used together, such as a layer or a block. Declare them in forward order.
  UnitId add_unit(std::string_view name) {
    if (name.empty()) detail::fail("add_unit: the name is empty");
    if (units_by_name_.contains(name)) detail::fail("add_unit: '{}' already names a unit", name);
    const UnitId id(units_.size());
    units_by_name_.emplace(name, id);
    units_.push_back({std::string(name), {}});
    return unit_ids_.emplace_back(id);
  }

  /// `name` must be unique in the whole model.
  ParamId add_param(UnitId unit, std::string_view name, const Shape& shape,
                    const ParamOptions& options = {}) {
    Unit& owner = units_[index_of(unit)];
    require_new_name("add_param", name);
    detail::require_at_least("weight_decay of " + std::string(name),
                             options.weight_decay.value_or(0), 0);
    detail::require_at_least("lr_scale of " + std::string(name), options.lr_scale, 0);
    if (options.type && is_integer(*options.type) && !options.frozen)
      detail::fail("add_param: '{}' is {}, and so must be frozen", name, to_string(*options.type));
    if (options.slice && (options.replicated || !options.slice->fits(shape))) {
      detail::fail("add_param: '{}' has a slice that does not fit its shape, or is also replicated",
                   name);
    }
    if (options.row_blocks != 1 || !options.row_splits.empty())
      (void)detail::row_blocks_of(name, shape, options.row_blocks, options.row_splits);
    if (shape.elements() > Shape::max_elements - elements_) {
      detail::fail("add_param: '{}' takes the model past 2^48 elements", name);
    }
    const ParamId id(params_.size());
    elements_ += shape.elements();
    params_by_name_.emplace(name, id);
    params_.push_back({std::string(name), shape, options, unit, {}});
    owner.params.push_back(id);
    return param_ids_.emplace_back(id);
  }

  /// A second name for a tied weight. It stays one tensor, reached through its own unit's lease.
  void add_alias(ParamId param, std::string_view name) {
    Param& target = params_[index_of(param)];
    require_new_name("add_alias", name);
    params_by_name_.emplace(name, param);
    target.aliases.emplace_back(name);
  }

  /// The parameter with this name or alias, if there is one.
  [[nodiscard]] std::optional<ParamId> find(std::string_view name) const {
    const auto found = params_by_name_.find(name);
    if (found == params_by_name_.end()) return std::nullopt;
    return found->second;
  }

  /// As `find`, but an unknown name is an error.
  [[nodiscard]] ParamId param(std::string_view name) const {
    const std::optional<ParamId> found = find(name);
    if (!found) detail::fail("the model has no parameter '{}'", name);
    return *found;
  }

  [[nodiscard]] const std::vector<UnitId>& units() const { return unit_ids_; }
  [[nodiscard]] const std::vector<ParamId>& params() const { return param_ids_; }
  /// The number of elements in all parameters, a tied one counted once.
  [[nodiscard]] std::int64_t elements() const { return elements_; }

  [[nodiscard]] const std::string& name(UnitId unit) const { return at(unit).name; }
  [[nodiscard]] const std::vector<ParamId>& params(UnitId unit) const { return at(unit).params; }

  [[nodiscard]] const std::string& name(ParamId param) const { return at(param).name; }
  [[nodiscard]] const Shape& shape(ParamId param) const { return at(param).shape; }
  [[nodiscard]] const ParamOptions& options(ParamId param) const { return at(param).options; }
  [[nodiscard]] UnitId unit(ParamId param) const { return at(param).unit; }
  [[nodiscard]] const std::vector<std::string>& aliases(ParamId param) const {
    return at(param).aliases;
  }

  /// `id.index()`, after checking that the id is this model's.
  [[nodiscard]] std::size_t index_of(UnitId id) const { return checked(id, unit_ids_, "UnitId"); }
  [[nodiscard]] std::size_t index_of(ParamId id) const {
    return checked(id, param_ids_, "ParamId");
  }

 private:
  struct Unit {
    std::string name;
    std::vector<ParamId> params;
  };

  struct Param {
    std::string name;
    Shape shape;
    ParamOptions options;
    UnitId unit;
    std::vector<std::string> aliases;
  };

  template <class Tag>
  static std::size_t checked(Id<Tag> id, const std::vector<Id<Tag>>& known, std::string_view type) {
    if (id.index() < known.size() && known[id.index()] == id) return id.index();
    if (id == Id<Tag>()) detail::fail("this {} was never assigned", type);
    detail::fail("{} {} belongs to another model, or was added after this copy of it was made",
                 type, id.index());
  }

  [[nodiscard]] const Unit& at(UnitId id) const { return units_[index_of(id)]; }
  [[nodiscard]] const Param& at(ParamId id) const { return params_[index_of(id)]; }

  void require_new_name(std::string_view call, std::string_view name) const {
    if (name.empty()) detail::fail("{}: the name is empty", call);
    if (find(name)) detail::fail("{}: '{}' already names a parameter", call, name);
  }

  std::vector<Unit> units_;
  std::vector<Param> params_;
  std::vector<UnitId> unit_ids_;
  std::vector<ParamId> param_ids_;
  std::map<std::string, UnitId, std::less<>> units_by_name_;
  std::map<std::string, ParamId, std::less<>> params_by_name_;
  std::int64_t elements_ = 0;
};

namespace detail {

inline void require_type(const Model& model, ParamId param, DType own, DType asked) {
  if (own == asked) return;
  fail("'{}' is {}, and not {}. Name its type, as in weight<float>(param)", model.name(param),
       to_string(own), to_string(asked));
}

}  // namespace detail
}  // namespace shardopt

template <class Tag>
struct std::hash<shardopt::Id<Tag>> {  // NOLINT(*-std-namespace-modification): it is our type
  std::size_t operator()(const shardopt::Id<Tag>& id) const noexcept { return id.index(); }
};
