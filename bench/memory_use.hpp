#pragma once

#include <fstream>
#include <stdexcept>
#include <string>

namespace bench {

/// How far this process's memory peaks above what it holds now. A shared page counts by its share.
class PeakMemory {
 public:
  PeakMemory() { std::ofstream("/proc/self/clear_refs") << 5; }

  /// Linux keeps a peak only of the resident size, so that peak's height is added to the share now.
  [[nodiscard]] double mib() const {
    return field("smaps_rollup", "Pss:") + field("status", "VmHWM:") - field("status", "VmRSS:") -
           start_;
  }

 private:
  static double field(const std::string& file, const std::string& name) {
    std::ifstream text("/proc/self/" + file);
    double kib = 0;
    for (std::string word; text >> word;) {
      if (word == name && text >> kib) return kib / 1024;
    }
    throw std::runtime_error("/proc/self/" + file + " has no " + name);
  }

  double start_ = field("smaps_rollup", "Pss:");
};

}  // namespace bench
