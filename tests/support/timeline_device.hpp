#pragma once

#include <algorithm>
#include <array>
#include <memory>
#include <shardopt/detail/comm/network.hpp>
#include <shardopt/detail/device/device_context.hpp>
#include <span>
#include <stdexcept>

namespace test {

/// Assumed, and not measured. In bytes per second and in seconds.
struct Rates {
  static constexpr double within_machine = 450e9;
  static constexpr double between_machines = 50e9;
  /// Bytes read and written, by a copy and by a kernel on 32 multiprocessors.
  static constexpr double copy = 3e12;
  static constexpr double kernel = 1e12;
  /// On the host and again on the GPU, for a kernel, a copy or an NCCL group.
  static constexpr double launch = 5e-6;
  /// On the host, for an event or for one send or receive.
  static constexpr double call = 1e-6;
  /// Once for each NCCL group.
  static constexpr double latency_within = 10e-6;
  static constexpr double latency_between = 30e-6;
};

/// A cost model of rank 0 in a job whose ranks all keep pace. It runs nothing. Work starts once the
/// host has launched it and its stream is free, and different streams do not slow each other.
class TimelineDevice final : public so::detail::DeviceContext {
 public:
  using Stream = so::detail::Stream;
  using Event = so::detail::Event;

  std::int64_t groups = 0;
  std::int64_t calls = 0;

  [[nodiscard]] double end() const { return std::ranges::max(ends_); }

  /// The two kinds of link work at once, and in both directions.
  void exchange(std::span<const so::detail::Message> messages) {
    double within = Rates::latency_within;
    double between = 0;
    for (const so::detail::Message& message : messages) {
      if (message.direction != so::detail::Message::Direction::send || message.peer == 0) continue;
      const auto bytes = static_cast<double>(message.bytes);
      message.peer < 8 ? within += bytes / Rates::within_machine
                       : between += bytes / Rates::between_machines;
    }
    ++groups;
    calls += std::ssize(messages);
    host_ += Rates::call * static_cast<double>(messages.size());
    launch(Stream::network, std::max(within, between > 0 ? between + Rates::latency_between : 0));
  }

  Event make_event() override { return std::make_shared<double>(0); }
  void record(const Event& event, Stream stream) override {
    host_ += Rates::call;
    *static_cast<double*>(event.get()) = end_of(stream);
  }
  void wait(Stream stream, const Event& event) override {
    host_ += Rates::call;
    end_of(stream) = std::max(end_of(stream), *static_cast<double*>(event.get()));
  }
  void pack(std::byte* /*target*/, const so::detail::Rows& rows, Stream stream) override {
    launch(stream, static_cast<double>(2 * rows.bytes * rows.count) / Rates::copy);
  }
  void reduce(const so::detail::ReduceJob& job, Stream stream) override {
    const std::int64_t each = (job.sources.count * size_of(job.sources.type)) + 4;
    launch(stream, static_cast<double>(job.tiles.elements * each) / Rates::kernel);
  }

  so::detail::Allocation allocate_own(so::detail::Space, std::int64_t) override { unmodelled(); }
  void synchronize(const Event&) override { unmodelled(); }
  void synchronize() override { unmodelled(); }
  void copy(void*, const void*, std::int64_t, Stream) override { unmodelled(); }
  void fill(void*, std::byte, std::int64_t, Stream) override { unmodelled(); }
  void add(const so::detail::AddJob&, Stream) override { unmodelled(); }
  void update(const so::detail::RuleKernels&, const so::detail::UpdateJob&, Stream) override {
    unmodelled();
  }
  void quantize(const so::detail::QuantizeJob&, Stream) override { unmodelled(); }
  void multiply(const so::detail::ProductJob&, Stream) override { unmodelled(); }
  void normalize(const so::detail::NormalizeJob&, Stream) override { unmodelled(); }
  void run_on_host(void (*)(void*), void*, Stream) override { unmodelled(); }

 private:
  [[noreturn]] static void unmodelled() { throw std::logic_error("the cost model lacks this"); }

  double& end_of(Stream stream) { return ends_.at(static_cast<std::size_t>(stream)); }

  void launch(Stream stream, double seconds) {
    host_ += Rates::launch;
    end_of(stream) = std::max(end_of(stream), host_) + Rates::launch + seconds;
  }

  double host_ = 0;
  std::array<double, so::detail::stream_count> ends_{};
};

}  // namespace test
