#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "shardopt/checkpoint_options.hpp"
#include "shardopt/detail/checkpoint/collective.hpp"
#include "shardopt/detail/checkpoint/file_writer.hpp"
#include "shardopt/detail/checkpoint/safetensors.hpp"

namespace shardopt::detail::checkpoint {

/// One rank's file, as it lies in memory. The shards and the lent arrays are that rank's, and the
/// rest is that of the rank which writes it. It borrows all but the header and the buffers.
class ShardFile {
 public:
  ShardFile(const StateDict& state, const Manifest& manifest, const SaveOptions& options, int rank)
      : state_(state), rank_(rank), buffers_(state.read_buffers()) {
    for (std::size_t index = 0; index < state.context.layout.params.size(); ++index)
      add_param(manifest, index);
    for (const auto& [name, buffer] : buffers_) {
      add(formatted("{}{}", buffer_prefix, name), {buffer.dtype, buffer.shape},
          read_host(buffer.bytes.data()));
    }
    for (const auto& [name, bytes] : options.arrays) {
      add(formatted("{}{}", array_prefix, name), {"U8", {std::ssize(bytes)}},
          [data = bytes.data(), copier = HostCopier(state.context.device())](Range wanted,
                                                                             std::byte* target) {
            copier.copy(target, data + wanted.begin, wanted.size());
          });
    }
    for (const auto& [name, bytes] : state.lent().foreign().arrays) {
      if (options.arrays.contains(name)) continue;
      const LentArrays::Key key = LentArrays::key_of(name);
      add(formatted("{}{}", array_prefix, name),
          {"U8", {state.lent().read(rank, key, {}, nullptr)}}, read_lent(key));
    }
    add(std::string(state_tensor), {"U8", {std::ssize(options.state)}},
        read_host(options.state.data()));
    // The widest first, which aligns all.
    std::ranges::sort(tensors_, {}, [](const Tensor& each) {
      return std::pair(-dtype_bytes(each.stored.dtype), each.index);
    });

    HeaderWriter writer;
    if (rank == 0 && state.parts.own() == 0) {
      writer.note(std::string(order_key), to_text(manifest.order));
      writer.note(std::string(saver_key), to_text(manifest.saver));
    }
    for (const Tensor& tensor : tensors_) writer.add(tensor.name, tensor.stored);
    header_ = writer.bytes();
  }
  ShardFile(const ShardFile&) = delete;
  ShardFile& operator=(const ShardFile&) = delete;

  [[nodiscard]] Parts parts() const {
    Parts parts{{std::ssize(header_), read_host(header_.data())}};
    for (const Tensor& tensor : tensors_)
      parts.push_back({stored_bytes(tensor.stored), tensor.read});
    return parts;
  }

 private:
  struct Tensor {
    std::size_t index;
    std::string name;
    StoredTensor stored;
    Part::Read read;
  };

  void add(std::string name, StoredTensor stored, Part::Read read) {
    tensors_.push_back({tensors_.size(), std::move(name), std::move(stored), std::move(read)});
  }

  [[nodiscard]] Part::Read read_lent(LentArrays::Key key) const {
    return [this, key](Range wanted, std::byte* target) {
      state_.lent().read(rank_, key, wanted, target);
    };
  }

  /// A split master is stored whole.
  [[nodiscard]] Part::Read read_halves(LentArrays::Key uppers, LentArrays::Key remainders) const {
    return [=, this](Range wanted, std::byte* target) {
      wanted.in_chunks(chunk_bytes, [&](Range chunk) {
        const Range half{chunk.begin / 2, chunk.end / 2};
        std::vector<std::byte> halves(static_cast<std::size_t>(chunk.size()));
        state_.lent().read(rank_, uppers, half, halves.data());
        state_.lent().read(rank_, remainders, half, halves.data() + half.size());
        join_halves(halves.data(), halves.data() + half.size(), halves.size() / 4,
                    target + (chunk.begin - wanted.begin));
      });
    };
  }

  void add_param(const Manifest& manifest, std::size_t index) {
    const SavedParam& param = manifest.params[index];
    const auto own = std::ranges::find(param.pieces, static_cast<std::size_t>(rank_), &Piece::file);
    if (own == param.pieces.end()) return;
    const auto add_array = [&](const StoredArray& stored, const Slot::Array& array) {
      add(stored.tensor, {stored.dtype, {stored.values(own->elements).size()}},
          read_lent(state_.key_of(index, &array)));
    };
    for (const Slot& slot : state_.slots(index)) {
      if (!slot.follows_weight()) continue;
      add_array(manifest.weight(param, slot.role == Slot::Role::ema), slot.arrays.front());
      if (param.frozen) return;
      if (slot.codec.is_split) {
        tensors_.back().read = read_halves(state_.key_of(index, &slot.arrays.front()),
                                           state_.key_of(index, &slot.arrays.back()));
      }
    }
    for (std::size_t moment = 0; const Slot::Array* array : moment_arrays(state_, index))
      add_array(manifest.moment(param, moment++), *array);
  }

  const StateDict& state_;
  int rank_;
  BufferMap buffers_;
  std::vector<Tensor> tensors_;
  std::string header_;
};

}  // namespace shardopt::detail::checkpoint
