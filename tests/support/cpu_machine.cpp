#include <algorithm>

#include "support/test_device.hpp"

namespace test {
namespace {

class CpuDevice final : public TestDevice {
 public:
  so::Device device() override { return {}; }

  void write(void* target, const Bytes& bytes) override {
    std::copy(bytes.begin(), bytes.end(), static_cast<std::byte*>(target));
  }

  std::shared_ptr<Bytes> read(const void* source, std::size_t bytes) override {
    const auto* begin = static_cast<const std::byte*>(source);
    return std::make_shared<Bytes>(begin, begin + bytes);
  }

  void finish() override {}
};

}  // namespace

Machine cpu_machine() {
  return {"cpu", [](int ranks) {
            return std::vector<std::shared_ptr<TestDevice>>(static_cast<std::size_t>(ranks),
                                                            std::make_shared<CpuDevice>());
          }};
}

}  // namespace test
