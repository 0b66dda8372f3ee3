#include <shardopt/detail/base/leak.hpp>
#include <shardopt/detail/comm/host_connector.hpp>
#include <shardopt/detail/comm/lost_save.hpp>
#include <shardopt/detail/comm/rendezvous.hpp>
#include <shardopt/detail/comm/together.hpp>
#include <shardopt/transport.hpp>
#ifdef WITH_CUDA
#include <shardopt/cuda.hpp>
#endif

#include "module.hpp"

namespace binding {
namespace {

using HostBytes = nb::ndarray<std::uint8_t, nb::ndim<1>, nb::device::cpu, nb::array_api>;
using Carry = std::function<void(int, HostBytes)>;

/// Its functions are Python's, and take the GIL.
class PythonTransport final : public so::Transport {
 public:
  PythonTransport(int rank, int size, Carry send, Carry receive, std::function<void()> close)
      : rank_(rank),
        size_(size),
        send_(std::move(send)),
        receive_(std::move(receive)),
        close_(std::move(close)) {}

  [[nodiscard]] int rank() const override { return rank_; }
  [[nodiscard]] int size() const override { return size_; }

  void send(int to, std::span<const std::byte> bytes) override {
    carry(send_, to, {const_cast<std::byte*>(bytes.data()), bytes.size()});  // NOLINT(*-const-cast)
  }
  void receive(int from, std::span<std::byte> bytes) override { carry(receive_, from, bytes); }
  bool cancel() noexcept override {
    close_();
    return true;
  }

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
  std::function<void()> close_;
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

/// It never waits for the GIL, whose holder may be waiting for the caller.
void drop(PyObject* object) {
  const auto decrement = [](void* held) { return Py_DecRef(static_cast<PyObject*>(held)), 0; };
  if (Py_IsInitialized() == 0) return;
  PyGILState_Check() != 0 ? decrement(object) : Py_AddPendingCall(decrement, object);
}

/// `allocate` gives a tensor of so many bytes, or None.
[[maybe_unused]] so::Allocator allocator_of(std::function<nb::object(std::int64_t)> allocate) {
  return [allocate = std::move(allocate)](std::int64_t bytes) -> std::shared_ptr<std::byte> {
    const nb::gil_scoped_acquire gil;
    nb::object tensor = allocate(bytes);
    if (tensor.is_none()) return {};
    const auto address = nb::cast<std::uintptr_t>(tensor.attr("data_ptr")());
    return {reinterpret_cast<std::byte*>(address),  // NOLINT(performance-no-int-to-ptr)
            [owner = tensor.release().ptr()](std::byte*) { drop(owner); }};
  };
}

Ranks on_gpu([[maybe_unused]] Ranks& host, [[maybe_unused]] int index,
             [[maybe_unused]] const std::function<nb::object(std::int64_t)>& allocate) {
#ifdef WITH_CUDA
  const so::Device device = so::cuda::device(index);
  const so::cuda::Group group(host.group, device);
  return kept({group, device, allocator_of(allocate), [group] { return group.nccl_bytes(); }});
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

/// Whether all ranks have come to this call. Otherwise each that comes makes it alone.
bool meet(Ranks& self, std::string_view function, std::string_view subject,
          std::optional<double> seconds) {
  so::detail::ProcessGroup& group = *self.group.process_group();
  const so::detail::Call call(function, subject,
                              static_cast<std::int64_t>(std::hash<std::string_view>()(subject)));
  std::optional<so::detail::Clock::duration> patience;
  if (seconds)
    patience =
        std::chrono::ceil<so::detail::Clock::duration>(std::chrono::duration<double>(*seconds));
  if (!so::detail::Rendezvous::is_joined(group, call, patience)) return false;
  group.announce(call);
  return true;
}

/// Whether all ranks depart within so many seconds.
bool announce_departure(Ranks& self, double seconds) {
  using so::detail::Clock;
  so::detail::ProcessGroup& group = *self.group.process_group();
  const auto deadline = Clock::now() + std::chrono::duration<double>(seconds);
  so::detail::HostConnector::of(self.group).announce_departure();
  group.is_departing = true;
  const auto is_over = [&] { return group.failed() || group.agreed() == group.announced(); };
  while (!is_over() && Clock::now() < deadline)
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
  return is_over();
}

}  // namespace

void bind_group(nb::module_& module) {
  module.def("has_lost_save", [] { return so::detail::has_lost_save.load(); });
  nb::class_<Ranks>(module, "Ranks")
      .def_static("alone", [] { return Ranks{so::single_rank_group()}; })
      .def_static(
          "connect",
          [](int rank, int size, Carry send, Carry receive, std::function<void()> close,
             bool shared_memory, double timeout) {
            return kept({so::make_group(
                std::make_shared<PythonTransport>(rank, size, std::move(send), std::move(receive),
                                                  std::move(close)),
                {.shared_memory = shared_memory,
                 .timeout = std::chrono::duration<double>(timeout),
                 .while_waiting = run_signal_handlers})});
          },
          WithoutGil())
      .def("on_gpu", on_gpu, WithoutGil())
      .def_prop_ro("nccl_bytes", [](const Ranks& self) { return self.nccl_bytes(); })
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
      .def("meet", meet, nb::arg(), nb::arg(), nb::arg("patience") = nb::none(), WithoutGil())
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
      .def("announce_departure", announce_departure, WithoutGil())
      .def(
          "leave", [](Ranks& self) { so::detail::HostConnector::of(self.group).leave_quietly(); },
          WithoutGil());
}

}  // namespace binding
