// How a rank that acts alone reads the others' shards, with no help from their trainers.
//
// State changes only in calls that all ranks have agreed on, so none changes while one rank stays
// out of them. A step is the only such call from which a rank returns before the others have made
// their changes. So a read names the steps that it has seen, and a rank that is behind says so.
#pragma once

#include <atomic>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "shardopt/detail/state/rank_context.hpp"

namespace shardopt::detail {

/// The arrays that a rank shows to the others. They outlast its optimizer, until that has ended on
/// all ranks.
class LentArrays {
 public:
  using Bytes = std::span<const std::byte>;
  using Key = std::uint64_t;

  /// Arrays that the engine does not own.
  struct Foreign {
    std::map<std::string, Bytes> arrays{};
    std::shared_ptr<void> owner{};
  };

  /// One that no checkpoint has.
  struct Unsaved {
    Bytes bytes{};
    std::shared_ptr<void> owner{};
  };

  /// Lends one more array, for as long as it lives.
  class Loan {
   public:
    static constexpr Key key = ~Key{0};

    Loan(LentArrays& lent, Bytes bytes) : lent_(lent) { lent_.lend_unsaved(key, {bytes}); }
    Loan(const Loan&) = delete;
    Loan& operator=(const Loan&) = delete;
    ~Loan() { lent_.lend_unsaved(key, {}); }

   private:
    LentArrays& lent_;
  };

  static Key key_of(std::size_t param, std::size_t array) { return (param << 8U) + array; }
  static Key key_of(std::string_view name) { return std::hash<std::string_view>()(name) | named; }

  /// Local. `by_param` has this rank's shard of each of a parameter's arrays.
  LentArrays(const RankContext& context, std::vector<std::vector<Bytes>> by_param)
      : context_(context),
        updated_(context.device().make_event()),
        server_(std::make_shared<Server>()) {
    server_->by_param = std::move(by_param);
    server_->arenas = context.arenas();
    server_->copy = context.device().make_reader(updated_);
    server_->disk = context.device().disk;
    if (is_served()) context.group().responder().lend(context.number(), server_);
  }
  LentArrays(const LentArrays&) = delete;
  LentArrays& operator=(const LentArrays&) = delete;

  ~LentArrays() {
    try {
      if (!is_served()) return;
      context_.group().tell(
          {.kind = Notice::Kind::dropped, .to = 0, .optimizer = context_.number()});
    } catch (...) {  // NOLINT(bugprone-empty-catch): the group has failed, which frees them
    }
  }

  /// Whether other ranks can read them.
  [[nodiscard]] bool is_served() const {
    return context_.world_size > 1 && context_.group().transport().has_notices();
  }

  /// Once a step's update is on its stream, even if there is none.
  void note_step() {
    context_.device().record(updated_, Stream::update);
    ++server_->steps;
  }
  [[nodiscard]] std::int64_t steps() const { return server_->steps; }

  /// Local. They replace the last ones.
  void lend(Foreign foreign) {
    std::map<Key, Bytes> by_key;
    for (const auto& [name, bytes] : foreign.arrays) by_key[key_of(name)] = bytes;
    const std::lock_guard lock(server_->mutex);
    server_->by_key.swap(by_key);
    std::swap(server_->foreign, foreign);
  }
  [[nodiscard]] const Foreign& foreign() const { return server_->foreign; }

  /// Local. An empty one ends the loan, which cannot fail.
  void lend_unsaved(Key key, Unsaved array) {
    const std::lock_guard lock(server_->mutex);
    if (array.bytes.empty() && !server_->unsaved.contains(key)) return;
    std::swap(server_->unsaved[key], array);
    if (server_->unsaved[key].bytes.empty()) server_->unsaved.erase(key);
  }
  /// Local. All that another optimizer has lent.
  void take_over(const LentArrays& earlier) {
    lend(earlier.foreign());
    for (const auto& [key, array] : earlier.server_->unsaved) lend_unsaved(key, array);
  }

  /// Local. Copies some bytes of any rank's array to the host, and returns the size of the array.
  std::int64_t read(int rank, Key key, Range bytes, std::byte* target) const {
    if (rank == context_.rank) return server_->copy_out(key, bytes, target);
    ProcessGroup& group = context_.group();
    Notice question{.kind = Notice::Kind::read, .to = rank, .key = key};
    question.optimizer = context_.number();
    question.steps = steps();
    std::int64_t size = 0;
    std::int64_t at = bytes.begin;
    do {
      question.bytes = {at, std::min(at + bytes_per_answer, bytes.end)};
      const std::span room(target + (at - bytes.begin),
                           static_cast<std::size_t>(question.bytes.size()));
      group.wait_until([&] { return (size = group.ask(question, room).result) != Lender::not_yet; },
                       std::chrono::milliseconds(1));
      if (size == Server::unreadable) {
        fail<FileError>("rank {} cannot read its state from the file in its offload_path",
                        group.world_rank(rank));
      }
      at = question.bytes.end;
    } while (at < bytes.end);
    return size;
  }

 private:
  static constexpr Key named = Key{1} << 63U;
  static constexpr std::int64_t bytes_per_answer = std::int64_t{1} << 20U;

  struct Server final : Lender {
    static constexpr std::int64_t unreadable = -2;
    std::int64_t read(const Notice& question, std::vector<std::byte>& bytes) override {
      if (steps != question.steps) return not_yet;
      bytes.resize(static_cast<std::size_t>(question.bytes.size()));
      try {
        return copy_out(question.key, question.bytes, bytes.data());
      } catch (const FileError&) {
        return unreadable;
      }
    }

    /// An array that is not there is empty.
    std::int64_t copy_out(Key key, Range bytes, std::byte* target) {
      const std::lock_guard lock(mutex);
      const Bytes array = find(key);
      const Range part = bytes.within({0, std::ssize(array)});
      if (disk && disk->holds(array.data())) {
        copy(target, target, 0);  // It waits for the update.
        disk->read(target, array.data() + part.begin, part.size());
      } else if (!part.empty()) {
        copy(target, array.data() + part.begin, part.size());
      }
      return std::ssize(array);
    }

    [[nodiscard]] Bytes find(Key key) const {
      if (key < named) return by_param.at(key >> 8U).at(key & 255U);
      if (const auto found = unsaved.find(key); found != unsaved.end()) return found->second.bytes;
      return by_key.contains(key) ? by_key.at(key) : Bytes();
    }

    std::atomic<std::int64_t> steps{0};
    std::mutex mutex;
    std::vector<Allocation> arenas;
    DeviceReader copy;
    std::shared_ptr<const DiskArena> disk;
    std::vector<std::vector<Bytes>> by_param;
    Foreign foreign;
    std::map<Key, Bytes> by_key;
    std::map<Key, Unsaved> unsaved;
  };

  const RankContext& context_;
  Event updated_;
  std::shared_ptr<Server> server_;
};

}  // namespace shardopt::detail
