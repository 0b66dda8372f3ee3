#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <vector>

namespace shardopt::detail {

/// A host copy of a tensor that a module keeps beside its parameters, such as a running mean.
struct Buffer {
  /// As safetensors names it. A complex number is two reals, in a last dimension of 2.
  std::string dtype;
  std::vector<std::int64_t> shape;
  std::string bytes{};
  /// It stands for a parameter that cannot be sharded.
  bool is_parameter = false;
};

using BufferMap = std::map<std::string, Buffer, std::less<>>;

/// How checkpoints reach the buffers of an adapter's module. Each rank has its own, and the members
/// are local.
class ModuleBuffers {
 public:
  [[nodiscard]] virtual BufferMap read() const = 0;
  /// Takes some of those that `read` gives, with the same shapes, in any type that has a size.
  virtual void write(const BufferMap& buffers) = 0;

 protected:
  ~ModuleBuffers() = default;
};

}  // namespace shardopt::detail
