#include <shardopt/detail/base/leak.hpp>
#include <shardopt/detail/comm/transport_connector.hpp>
#include <shardopt/transport.hpp>
#ifdef WITH_CUDA
#include <shardopt/cuda.hpp>
#endif

#include "module.hpp"

namespace binding {
namespace {

using HostBytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::device::cpu, nb::array_api>;
using Carry = std::function<void(int, HostBytes)>;

/// Its two functions are Python's, and take the GIL.
class PythonTransport final : public so::Transport {
 public:
  PythonTransport(int rank, int size, Carry send, Carry receive)
      : rank_(rank), size_(size), send_(std::move(send)), receive_(std::move(receive)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int to, std::span<const std::byte> bytes) override {
    carry(send_, to, {const_cast<std::byte*>(bytes.data()), bytes.size()});  // NOLINT(*-const-cast)
  }
  void receive(int from, std::span<std::byte> bytes) override { carry(receive_, from, bytes); }

 private:
  static void carry(const Carry& function, int peer, std::span<std::byte> bytes) {
    const nb::gil_scoped_acquire gil;
    try {
      function(peer, HostBytes(bytes.data(), {bytes.size()}, nb::none()));
    } catch (const nb::python_error& error) {
      throw so::GroupError(nb::str(error.value()).c_str());
    }
  }

  int rank_;
  int size_;
  Carry send_;
  Carry receive_;
};

/// Lets Ctrl-C end a wait.
void run_signal_handlers() {
  const nb::gil_scoped_acquire gil;
  if (PyErr_CheckSignals() != 0) throw nb::python_error();
}

/// A group's end is collective, which a garbage collector cannot be.
Ranks kept(const Ranks& ranks) {
  so::detail::leak(std::make_shared<Ranks>(ranks));
  return ranks;
}

Ranks on_gpu([[maybe_unused]] Ranks& host, [[maybe_unused]] int index,
             [[maybe_unused]] std::uintptr_t stream) {
#ifdef WITH_CUDA
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  const so::Device device = so::cuda::device(index, reinterpret_cast<cudaStream_t>(stream));
  return kept({so::cuda::Group(host.group, device), device});
#else
  so::detail::fail<so::DeviceError>(
      "this shardopt was built without CUDA. Install it again with nvcc on PATH, or pass "
      "device='cpu'");
#endif
}

/// Fills in the other ranks' `bytes`, a bounded part at a time.
void gather(Ranks& self, std::string_view call, std::string_view subject,
            const nb::ndarray<std::uint8_t, nb::c_contig, nb::device::cpu>& bytes,
            std::int64_t begin, std::int64_t end) {
  so::detail::ProcessGroup& group = *self.group.process_group();
  group.throw_if_failed();
  const std::span all = std::as_writable_bytes(std::span(bytes.data(), bytes.size()));
  so::detail::Range{0, std::ssize(all)}.in_chunks(
      std::int64_t{4} << 20U, [&](so::detail::Range part) {
        const so::detail::Range mine = so::detail::Range{begin, end}.within(part);
        group.gather(so::detail::Call(call, subject, std::ssize(all)),
                     all.subspan(static_cast<std::size_t>(part.begin),
                                 static_cast<std::size_t>(part.size())),
                     mine.empty() ? so::detail::Range{} : mine.shifted(-part.begin));
      });
}

}  // namespace

void bind_group(nb::module_& module) {
  nb::class_<Ranks>(module, "Ranks")
      .def_static("alone", [] { return Ranks{so::single_rank_group()}; })
      .def_static(
          "connect",
          [](int rank, int size, Carry send, Carry receive, bool shared_memory) {
            return kept({so::make_group(
                std::make_shared<PythonTransport>(rank, size, std::move(send), std::move(receive)),
                {.shared_memory = shared_memory, .while_waiting = run_signal_handlers})});
          },
          WithoutGil())
      .def("on_gpu", on_gpu, WithoutGil())
      .def_prop_ro("rank", [](const Ranks& self) { return self.group.rank(); })
      .def_prop_ro("size", [](const Ranks& self) { return self.group.size(); })
      .def("set_timeout",
           [](Ranks& self, double seconds) {
             self.group.set_timeout(std::chrono::duration<double>(seconds));
           })
      .def(
          "barrier",
          [](Ranks& self, std::string_view call) {
            self.group.process_group()->barrier(so::detail::Call(call));
          },
          WithoutGil())
      .def(
          "announce",
          [](Ranks& self, std::string_view call, std::string_view subject) {
            self.group.process_group()->throw_if_failed();
            self.group.process_group()->announce(so::detail::Call(call, subject));
          },
          WithoutGil())
      .def("gather", gather, WithoutGil())
      .def(
          "together",
          [](Ranks& self, std::string_view call, const std::string& error) {
            const auto failure = so::detail::try_together<so::UsageError>(
                *self.group.process_group(), so::detail::Call(call), [&] {
                  if (!error.empty()) throw so::UsageError(error);
                });
            return failure ? failure->message : "";
          },
          WithoutGil())
      .def("broadcast",
           [](Ranks& self, std::string_view call, const nb::bytes& given) {
             std::string text(given.c_str(), given.size());
             {
               const nb::gil_scoped_release release;
               text = so::detail::broadcast_text(*self.group.process_group(),
                                                 so::detail::Call(call), std::move(text), 0);
             }
             return nb::bytes(text.data(), text.size());
           })
      .def(
          "fail", [](Ranks& self, std::string_view why) { self.group.process_group()->fail(why); },
          WithoutGil())
      .def(
          "depart",
          [](Ranks& self) {
            if (auto* connector =
                    dynamic_cast<so::detail::TransportConnector*>(self.group.connector().get()))
              connector->depart();
          },
          WithoutGil());
}

}  // namespace binding
