#include "nccl_meeting.hpp"

#include <fstream>
#include <string>
#include <utility>

#include "fault.hpp"

namespace gpusim {
namespace {

namespace fs = std::filesystem;

std::string file_name(int from, int to, std::uint64_t number, std::string_view call,
                      std::size_t bytes) {
  return fmt::format("{} to {}, number {}: {} of {} bytes", from, to, number, call, bytes);
}

}  // namespace

Meeting::Meeting(fs::path folder, int rank) : folder_(std::move(folder)), rank_(rank) {}

bool Meeting::sign(std::string_view list, std::string_view name) {
  fs::create_directories(folder_ / list);
  return fs::create_directory(folder_ / list / name);
}

int Meeting::signatures(std::string_view list) const {
  return static_cast<int>(std::distance(fs::directory_iterator(folder_ / list), {}));
}

void Meeting::send(int to, std::string_view call, std::span<const std::byte> bytes) {
  const fs::path draft = folder_ / std::to_string(rank_);
  std::ofstream file(draft, std::ios::binary);
  file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
  file.close();
  if (!file) fault("cannot write {}", draft.string());
  fs::rename(draft, folder_ / file_name(rank_, to, sent_[to]++, call, bytes.size()));
}

bool Meeting::receive(int from, std::string_view call, std::span<std::byte> bytes) {
  const fs::path path = folder_ / file_name(from, rank_, received_[from], call, bytes.size());
  if (!std::ifstream(path, std::ios::binary)
           .read(reinterpret_cast<char*>(bytes.data()), std::ssize(bytes)))
    return false;
  ++received_[from];
  return fs::remove(path);
}

}  // namespace gpusim
