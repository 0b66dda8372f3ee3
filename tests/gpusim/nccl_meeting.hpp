#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <map>
#include <span>
#include <string_view>

namespace gpusim {

/// The folder in which one communicator's processes meet. Each message is a file.
class Meeting {
 public:
  Meeting(std::filesystem::path folder, int rank);

  /// False if a process has put this number on the list before.
  bool sign(std::string_view list, std::string_view name);
  [[nodiscard]] int signatures(std::string_view list) const;

  void send(int to, std::string_view call, std::span<const std::byte> bytes);
  /// False until the next message from that rank is there, and for ever if its call or size
  /// differs.
  bool receive(int from, std::string_view call, std::span<std::byte> bytes);

 private:
  std::filesystem::path folder_;
  int rank_;
  std::map<int, std::uint64_t> sent_;
  std::map<int, std::uint64_t> received_;
};

}  // namespace gpusim
