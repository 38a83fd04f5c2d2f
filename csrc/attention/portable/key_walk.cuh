// A block that holds keys, on its way through the queries of the heads that share them.
#pragma once

#include "attention/portable/block.cuh"

namespace hpc::attention::portable {

// The tile's lane is its head in the gradients.
template <class Shape>
class KeyWalk {
  static constexpr int kStep = Shape::kStep;

 public:
  __device__ __forceinline__ KeyWalk(const AttentionCall& call, const Tile& tile, Parts parts)
      : call_(call), tile_(tile) {
    const unsigned row_parts = parts.of_rows, lane = tile.lane;
    const int heads = unsigned(call.size.heads) / unsigned(call.size.kv_heads * parts.of_heads);
    head_ = lane / row_parts * heads, end_head_ = head_ + heads;
    rows_ = tile.sequence.queries_seeing(call.scoring.band, tile.first, keys().end - 1);
    if (rows_.begin < rows_.end) {
      const int first = Shape::aligned(rows_.begin);
      const int length = kStep * ceil_div<unsigned>(rows_.end - first, kStep * row_parts);
      rows_.begin = first + lane % row_parts * length;
      rows_.end = min(rows_.begin + length, rows_.end);
    }
    if (rows_.begin >= rows_.end) end_head_ = head_;
    walk_ = {rows_, states()};
  }

  __device__ __forceinline__ bool has_step() const { return head_ < end_head_; }
  __device__ __forceinline__ int head() const { return head_; }
  __device__ __forceinline__ int row() const { return walk_.position(); }
  __device__ __forceinline__ bool is_altered() const { return walk_.is_altered(); }

  __device__ __forceinline__ void advance() {
    if (!walk_.advance(states()) && ++head_ < end_head_) walk_ = {rows_, states()};
  }

 private:
  __device__ __forceinline__ Range keys() const {
    return {tile_.first, min(tile_.first + Shape::kHeld, tile_.sequence.keys)};
  }

  __device__ __forceinline__ auto states() const {
    return [this](Range rows) {
      return state_of(call_.scoring.mask, tile_.sequence.batch, head_, rows, keys());
    };
  }

  const AttentionCall& call_;
  const Tile& tile_;
  int head_, end_head_;
  Range rows_;
  TileWalk<kStep, Shape::kGeneral> walk_;
};

}  // namespace hpc::attention::portable
