#include <shardopt/checkpoint.hpp>
#include <shardopt/detail/checkpoint/find_checkpoint.hpp>
#include <shardopt/detail/checkpoint/manifest_text.hpp>
#include <shardopt/detail/engine/state_dict.hpp>

#include "module.hpp"

namespace binding {
namespace {

using Path = std::filesystem::path;
/// By name: the type as safetensors names it, the shape, the bytes, and whether it is a parameter.
using Buffers =
    std::map<std::string, std::tuple<std::string, std::vector<std::int64_t>, nb::bytes, bool>>;

nb::bytes as_bytes(const std::string& text) { return nb::bytes(text.data(), text.size()); }

/// The checkpoint that `resume` would try first, and the rule of each parameter that it trained.
auto first_checkpoint(const Path& run, std::optional<std::int64_t> step) {
  using namespace so::detail::checkpoint;
  const Path folder = find_checkpoint(run, step);
  const Manifest manifest = read_manifest(folder);
  std::map<std::string, std::string> rules;
  for (const SavedParam& param : manifest.params) {
    if (!param.frozen) rules[param.name] = manifest.rules[param.rule].name;
  }
  return std::pair(folder, rules);
}

so::detail::BufferMap to_map(const Buffers& buffers) {
  so::detail::BufferMap all;
  for (const auto& [name, buffer] : buffers) {
    const auto& [dtype, shape, bytes, is_parameter] = buffer;
    all[name] = {dtype, shape, {bytes.c_str(), bytes.size()}, is_parameter};
  }
  return all;
}

using Bytes = nb::ndarray<const std::uint8_t, nb::c_contig>;
/// The type, and the bytes of each piece.
using Array = std::pair<std::string, std::vector<Bytes>>;
/// The name, the shape, the weight, the moments and the updates.
using ImportedParam = std::tuple<std::string, std::vector<std::int64_t>, std::optional<Array>,
                                 std::map<std::string, Array>, std::optional<std::int64_t>>;

std::span<const std::byte> span_of(const Bytes& bytes) {
  return std::as_bytes(std::span(bytes.data(), bytes.size()));
}

void import_state(Optimizer& self, const std::string& origin,
                  const std::vector<ImportedParam>& params, std::int64_t step, bool allow_missing,
                  const Buffers& buffers) {
  const auto array_of = [](const Array& given) {
    so::ImportedArray array{type_named(given.first)};
    for (const Bytes& piece : given.second) array.pieces.push_back(span_of(piece));
    return array;
  };
  so::ImportedState imported{origin, {}, step, allow_missing};
  for (const auto& [name, shape, weight, moments, updates] : params) {
    so::ImportedParam& param = imported.params.emplace_back(so::ImportedParam{name, shape});
    if (weight) param.weight = array_of(*weight);
    for (const auto& [slot, moment] : moments) param.moments[slot] = array_of(moment);
    param.updates = updates;
  }
  const so::detail::BufferMap map = to_map(buffers);
  const nb::gil_scoped_release release;
  namespace checkpoint = so::detail::checkpoint;
  checkpoint::guarded(checkpoint::import_state, *self.engine, imported, map);
}

/// A thread of the library's may drop the result, and may not wait for the GIL.
template <class Arrays>
std::shared_ptr<void> owner_of(Arrays arrays) {
  return {new Arrays(std::move(arrays)), [](void* dropped) {
            const auto free = [](void* held) {
              delete static_cast<Arrays*>(held);
              return 0;
            };
            if (Py_IsInitialized() == 0) return;
            PyGILState_Check() != 0 ? free(dropped) : Py_AddPendingCall(free, dropped);
          }};
}

void lend(Optimizer& self, std::map<std::string, Bytes> arrays) {
  std::map<std::string, std::span<const std::byte>> spans;
  for (const auto& [name, bytes] : arrays) spans[name] = span_of(bytes);
  std::shared_ptr<void> owner = owner_of(std::move(arrays));
  const nb::gil_scoped_release release;
  self.engine->lend(std::move(spans), std::move(owner));
}

class PythonBuffers final : public so::detail::ModuleBuffers {
 public:
  PythonBuffers(std::function<Buffers()> read, std::function<void(Buffers)> write)
      : read_(std::move(read)), write_(std::move(write)) {}

  [[nodiscard]] so::detail::BufferMap read() const override {
    const nb::gil_scoped_acquire gil;
    return to_map(read_());
  }

  void write(const so::detail::BufferMap& buffers) override {
    const nb::gil_scoped_acquire gil;
    Buffers all;
    for (const auto& [name, buffer] : buffers)
      all[name] = {buffer.dtype, buffer.shape, as_bytes(buffer.bytes), buffer.is_parameter};
    write_(std::move(all));
  }

 private:
  std::function<Buffers()> read_;
  std::function<void(Buffers)> write_;
};

}  // namespace

void bind_checkpoint(nb::module_& module, nb::class_<Optimizer>& optimizer) {
  module.def("read_saved_array", [](const Path& folder, int rank, const std::string& name) {
    return as_bytes(so::read_saved_array(folder, rank, name));
  });
  module.def("first_checkpoint", first_checkpoint, nb::arg(), nb::arg().none());
  nb::class_<so::Resumed>(module, "Resumed")
      .def_ro("step", &so::Resumed::step)
      .def_ro("folder", &so::Resumed::folder)
      .def_ro("damaged", &so::Resumed::damaged)
      .def_ro("missing", &so::Resumed::missing)
      .def_ro("unused", &so::Resumed::unused)
      .def_ro("parts", &so::Resumed::parts)
      .def_prop_ro("states", [](const so::Resumed& self) {
        nb::list states;
        for (const std::string& state : self.state) states.append(as_bytes(state));
        return states;
      });
  nb::class_<so::LoadedWeights>(module, "LoadedWeights")
      .def_ro("missing", &so::LoadedWeights::missing)
      .def_ro("unused", &so::LoadedWeights::unused)
      .def_ro("resized", &so::LoadedWeights::resized)
      .def_ro("missing_buffers", &so::LoadedWeights::missing_buffers);

  optimizer
      .def("use_buffers",
           [](Optimizer& self, std::function<Buffers()> read, std::function<void(Buffers)> write) {
             self.buffers = std::make_shared<PythonBuffers>(std::move(read), std::move(write));
             self.engine->state_dict().buffers = self.buffers;
           })
      .def(
          "save",
          [](Optimizer& self, const Path& folder, const nb::bytes& state,
             std::optional<std::int64_t> keep, std::optional<std::int64_t> keep_every,
             bool background, bool frozen, bool allow_gradients,
             const std::map<std::string, nb::ndarray<nb::c_contig>>& arrays) {
            so::SaveOptions options{
                {state.c_str(), state.size()}, keep, background, frozen, keep_every};
            options.allow_gradients = allow_gradients;
            for (const auto& [name, array] : arrays)
              options.arrays[name] = {static_cast<const std::byte*>(array.data()), array.nbytes()};
            const nb::gil_scoped_release release;
            return so::save(self, folder, options);
          },
          nb::arg(), nb::arg(), nb::arg().none(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(),
          nb::arg())
      .def("import_state", import_state)
      .def("lend", lend)
      .def("lend_unsaved",
           [](Optimizer& self, std::string_view name, const Bytes& bytes) {
             self.engine->lend_unsaved(name, span_of(bytes), owner_of(bytes));
           })
      .def("end_loan",
           [](Optimizer& self, std::string_view name) { self.engine->lend_unsaved(name, {}, {}); })
      .def("read_lent",
           [](const Optimizer& self, int rank, std::string_view name) {
             std::string bytes;
             {
               const nb::gil_scoped_release release;
               bytes = self.engine->read_lent(rank, name);
             }
             return as_bytes(bytes);
           })
      .def(
          "wait_for_save", [](Optimizer& self) { so::wait_for_save(self); }, WithoutGil())
      .def(
          "finish_own_save", [](Optimizer& self) { self.engine->state_dict().finish_own_save(); },
          WithoutGil())
      .def(
          "resume",
          [](Optimizer& self, const Path& folder, std::optional<std::int64_t> step, bool fall_back,
             bool allow_missing, std::vector<std::string> skip,
             const std::function<std::string(so::Resumed)>& fault_of) {
            const auto check = [&](const so::Resumed& found) {
              if (const std::string fault = fault_of(found); !fault.empty())
                throw so::FileError(fault);
            };
            return so::resume(self, folder,
                              {step, fall_back, allow_missing, std::move(skip), check});
          },
          nb::arg(), nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), WithoutGil())
      .def(
          "load_weights",
          [](Optimizer& self, const Path& path, std::string prefix, bool allow_missing,
             std::function<std::string(const std::string&)> rename, bool allow_resize) {
            return so::load_weights(
                self, path, {std::move(prefix), allow_missing, std::move(rename), allow_resize});
          },
          WithoutGil())
      .def(
          "export",
          [](Optimizer& self, const Path& path, std::string prefix, bool trainable_only,
             std::string_view dtype, bool ema, std::optional<std::int64_t> max_shard_bytes) {
            so::export_weights(self, path,
                               {std::move(prefix), trainable_only, precision_named(dtype).precision,
                                ema, max_shard_bytes});
          },
          nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none(), WithoutGil());
}

}  // namespace binding
