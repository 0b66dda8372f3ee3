#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <exception>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/draft.hpp"
#include "shardopt/detail/checkpoint/safetensors.hpp"
#include "shardopt/detail/cpu/cpu_backend.hpp"
#include "shardopt/detail/porter.hpp"

namespace shardopt::detail::checkpoint {

/// What each rank saves is its shard, even at a stage where it holds more.
inline Extent saved_piece(const Layout& layout, std::size_t param, int rank) {
  return layout.piece(param, layout.shard_around(param, rank));
}

/// All but the files.
inline Manifest describe(const NamedState& state, bool with_frozen) {
  const Runtime& runtime = state.runtime;
  Manifest manifest{.step = state.tally.applied,
                    .skips = state.tally.skips,
                    .ema_steps = state.tally.averaged,
                    .rule = std::string(runtime.blueprint().policies.rule),
                    .precision = runtime.compute(),
                    .slots = state.arrays.slots(),
                    .params = list_params(runtime.model())};
  if (state.loss_scale != nullptr) manifest.loss_scale = *state.loss_scale;
  for (std::size_t index = 0; index < manifest.params.size(); ++index) {
    SavedParam& param = manifest.params[index];
    param.steps = state.tally.by_param[index];
    for (int rank = 0; rank < runtime.ranks() && (with_frozen || !param.frozen); ++rank) {
      const Extent elements = saved_piece(runtime.layout(), index, rank);
      if (!elements.empty()) param.pieces.push_back({static_cast<std::size_t>(rank), elements});
    }
  }
  return manifest;
}

/// This rank's file, as it lies in memory. It borrows all but the header and the attachment.
class Shard {
 public:
  Shard(const NamedState& state, const SaveOptions& options) : state_(state), parts_(1) {
    add_slots(4);
    if (options.frozen) add_frozen();
    add_slots(1);
    if (const auto attachment = state.attachment.lock()) attached_ = attachment->pack();
    opaque_ = {add_opaque(state_tensor, options.state), add_opaque(attachment_tensor, attached_)};
    header_ = writer_.bytes();
    parts_.front() = std::as_bytes(std::span(header_));
  }
  Shard(const Shard&) = delete;
  Shard& operator=(const Shard&) = delete;

  [[nodiscard]] const Parts& parts() const { return parts_; }
  [[nodiscard]] OpaqueBytes opaque() const { return opaque_; }

 private:
  void add(const std::string& name, std::string_view dtype, std::int64_t values,
           const std::byte* data) {
    writer_.add(name, {std::string(dtype), {values}});
    parts_.emplace_back(data, static_cast<std::size_t>(values * dtype_bytes(dtype)));
  }

  std::int64_t add_opaque(std::string_view name, std::string_view bytes) {
    add(std::string(name), "U8", std::ssize(bytes), std::as_bytes(std::span(bytes)).data());
    return std::ssize(bytes);
  }

  template <class Visit>
  void for_each_piece(bool frozen, const Visit& visit) const {
    const Runtime& runtime = state_.runtime;
    for (const ParamId param : runtime.model().params()) {
      const Extent piece = saved_piece(runtime.layout(), param.index(), runtime.rank());
      if (runtime.model().options(param).frozen == frozen && !piece.empty())
        visit(runtime.model().name(param), param.index(), piece);
    }
  }

  void add_slots(std::int64_t value_bytes) {
    for (std::size_t index = 0; index < state_.arrays.slots().size(); ++index) {
      const StateSlot& slot = state_.arrays.slots()[index];
      if (slot.value_bytes != value_bytes) continue;
      for_each_piece(false, [&](const std::string& name, std::size_t param, Extent piece) {
        add(tensor_name(slot.name, name), dtype_name(slot), slot.values(piece).size(),
            state_.arrays.address(index, param, piece.begin));
      });
    }
  }

  void add_frozen() {
    for_each_piece(true, [&](const std::string& name, std::size_t param, Extent piece) {
      const Held weight = state_.held.weights().held(param);
      add(tensor_name(frozen_slot, name), dtype_name(weight.type), piece.size(),
          weight.address(piece.begin));
    });
  }

  const NamedState& state_;
  HeaderWriter writer_;
  std::string header_;
  std::string attached_;
  OpaqueBytes opaque_;
  Parts parts_;
};

/// Collective. Copies the shard to the host, and leaves the rest to a thread.
inline void save_in_background(const NamedState& state, const Call& call,
                               std::shared_ptr<Draft> draft, const Shard& shard, Manifest manifest,
                               const SaveOptions& options) {
  Channel& channel = state.runtime.channel();
  const Parts& parts = shard.parts();
  std::size_t bytes = 0;
  for (const auto part : parts) bytes += part.size();
  Allocation copy;
  allocate_together(channel, call, [&] {
    copy = CpuBackend::allocate_untouched(static_cast<std::int64_t>(bytes));
    std::byte* next = copy.get();
    for (const auto part : parts) {
      state.runtime.backend().copy(std::exchange(next, next + part.size()), part.data(),
                                   std::ssize(part), Stream::trainer);
    }
    state.runtime.backend().synchronize();
  });

  auto work = [draft = std::move(draft), copy = std::move(copy), bytes,
               manifest = std::move(manifest), keep = options.keep, opaque = shard.opaque(),
               leads = channel.rank() == 0, timeout = channel.timeout()]() mutable {
    std::exception_ptr failure;
    try {
      const auto from_host = [](void* target, const void* source, std::int64_t count) {
        std::memcpy(target, source, static_cast<std::size_t>(count));
      };
      draft->write({{copy.get(), bytes}}, from_host, opaque);
    } catch (const FileError&) {
      failure = std::current_exception();
    }
    copy.reset();
    // Even after its own failure, so that removing the draft does not fail the others.
    if (leads) draft->await_writers(timeout);
    if (failure) std::rethrow_exception(failure);
    if (leads) draft->commit(std::move(manifest), keep);
  };
  channel.failing_together([&] { state.background.start(std::move(work)); });
}

inline Path save(const NamedState& state, const Path& run, const SaveOptions& options) {
  const Runtime& runtime = state.runtime;
  Channel& channel = runtime.channel();
  if (options.keep) require_at_least("save: keep", static_cast<double>(*options.keep), 1);
  if (std::ssize(options.state) > max_state_bytes)
    fail("save: state has {} bytes, but the limit is {}", options.state.size(), max_state_bytes);
  for (const ParamId param : runtime.model().params()) {
    if (options.frozen || !runtime.model().options(param).frozen)
      state.desk.require_set("save", param);
  }
  const Call call = begin_call(state, "save", run,
                               formatted("{}{}", options.background ? ", in the background" : "",
                                         options.frozen ? "" : ", no frozen weights"));
  finish_background(state, call);
  require_no_gradients(state, call, "save");

  const bool leads = runtime.rank() == 0;
  Manifest manifest;
  std::optional<Draft::Claim> claim;
  together<FileError>(channel, call, [&] {
    claim.emplace(leads ? Draft::prepare(run, manifest = describe(state, options.frozen))
                        : Draft::Claim());
  });
  channel.broadcast(call, std::as_writable_bytes(std::span(&claim->generation, 1)), 0);
  // A background thread must not follow a later change of the working folder.
  auto draft = std::make_shared<Draft>(std::filesystem::absolute(run), state.tally.applied,
                                       std::move(*claim), runtime.rank(), runtime.ranks());
  std::optional<Shard> shard;
  together<FileError>(channel, call, [&] {
    draft->mark();
    shard.emplace(state, options);
  });

  if (options.background) {
    save_in_background(state, call, std::move(draft), *shard, std::move(manifest), options);
  } else {
    const Porter porter(runtime.backend());
    const auto copy = [&](void* target, const void* source, std::int64_t bytes) {
      porter.copy(target, source, bytes);
    };
    together<FileError>(channel, call,
                        [&] { draft->write(shard->parts(), copy, shard->opaque()); });
    together<FileError>(channel, call, [&] {
      if (leads) draft->commit(std::move(manifest), options.keep);
      draft.reset();
    });
  }
  return run / step_name(state.tally.applied);
}

inline void wait_for_save(const NamedState& state) {
  state.runtime.channel().throw_if_failed();
  finish_background(state, state.runtime.call("wait_for_save"));
}

}  // namespace shardopt::detail::checkpoint
