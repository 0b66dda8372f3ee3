#pragma once

#include <condition_variable>
#include <cstdint>
#include <deque>
#include <functional>
#include <list>
#include <mutex>
#include <set>
#include <vector>

namespace gpusim {

struct Stream;

/// Reached once a stream has finished this much work.
struct Mark {
  Stream* stream = nullptr;
  std::uint64_t count = 0;

  [[nodiscard]] bool reached() const;
};

enum class Progress : std::uint8_t { none, some, finished };

struct Work {
  /// Tries to run. If it cannot finish, it adds the streams that it waits for to `blockers`.
  std::function<Progress(std::vector<Stream*>& blockers)> attempt;
  /// When it was enqueued. A wait counts as newest of all, since passing it does nothing.
  std::uint64_t age = UINT64_MAX;
};

struct Stream {
  int device = 0;
  bool destroyed = false;
  std::deque<Work> pending{};
  std::uint64_t finished = 0;

  [[nodiscard]] Mark end() { return {this, finished + pending.size()}; }
};

inline bool Mark::reached() const { return stream == nullptr || stream->finished >= count; }

/// Runs streams only while a host thread waits for them or asks about them, in a hostile order:
/// - lazy runs only what the wait needs, which shows results read and pinned buffers reused early;
/// - newest runs the newest work that may run, which shows a missing wait between streams.
/// Callers hold the simulator's one lock.
class Scheduler {
 public:
  Stream& add_stream(int device) { return streams_.emplace_back(Stream{device}); }
  [[nodiscard]] std::vector<Mark> ends(int device);

  void push(Stream& stream, std::function<Progress(std::vector<Stream*>&)> attempt);
  void push_action(Stream& stream, std::function<void()> action);
  void push_wait(Stream& stream, Mark mark);

  /// Runs as much towards `goal` as is possible now, and returns whether it was reached.
  bool run_towards(Mark goal);
  /// Also waits for other threads to enqueue what `goal` needs.
  void run_until(Mark goal, std::unique_lock<std::mutex>& lock);
  /// Tells the waiting threads that something may be able to run now.
  void notify() { changed_.notify_all(); }

 private:
  bool attempt_head(Stream& stream, std::vector<Stream*>& blockers);
  bool advance_lazily(Stream& wanted);
  bool advance_newest();

  /// Destroyed streams stay, because marks point to them.
  std::list<Stream> streams_;
  std::set<Stream*> busy_;
  std::uint64_t clock_ = 0;
  std::condition_variable changed_;
};

}  // namespace gpusim
