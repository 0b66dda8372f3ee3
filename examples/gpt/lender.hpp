#pragma once

#include <memory>
#include <shardopt/model.hpp>

#include "layers.hpp"

namespace gpt {

/// A lease on one unit, seen as fp32 matrices.
class Tensors {
 public:
  virtual ~Tensors() = default;
  virtual Weight weight(shardopt::ParamId param) = 0;
  virtual Gradient grad(shardopt::ParamId param) = 0;
};

/// Where the network gets its weights. Behind this, one network serves all policy combinations.
class Lender {
 public:
  virtual ~Lender() = default;
  virtual std::unique_ptr<Tensors> forward(shardopt::UnitId unit) = 0;
  virtual std::unique_ptr<Tensors> backward(shardopt::UnitId unit) = 0;
};

}  // namespace gpt
