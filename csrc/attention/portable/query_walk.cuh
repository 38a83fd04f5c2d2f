// A block that holds queries, on its way through the keys.
#pragma once

#include "attention/portable/block.cuh"

namespace hpc::attention::portable {

// What a warp looks up in each step. It has no registers to spare for it.
struct alignas(16) WarpView {
  Range clear;  // The keys that all of its rows see.
  int end;      // Of those that the block sees.
  int row;
  const void *keys, *values;  // The sequence's first.
};

// Keys and values have one buffer each, which is filled while the other one is read.
template <class Shape, int kTensors>
struct QueryShape : Shape {
  static constexpr bool kHoldsKeys = false;
  static constexpr int kHeld = kWarps * Shape::kWarpRows;

  struct Shared {
    char rows[2 * Shape::kStep + kTensors * kHeld][Shape::Rows::kRowBytes];
    WarpView views[kWarps];
    Tile tile;
  };
};

enum class Step { kThis, kNext };

template <class Shape>
class QueryWalk {
  using T = typename Shape::T;
  using Rows = typename Shape::Rows;
  static constexpr int kStep = Shape::kStep;

  // A general kernel has no register to keep the shuffled index in.
  const int warp_ = Shape::kGeneral ? threadIdx.x / kWarpSize : warp_index();

 public:
  const int warp_row = warp_ * Shape::kWarpRows;
  const Rows keys{shared_address(block_memory())}, values = keys.from(kStep);

  __device__ __forceinline__ QueryWalk(const AttentionCall& call, const Tile& tile)
      : call_(call), tile_(tile), walk_({Shape::aligned(seen().begin), seen().end}, states()) {
    const Sequence& sequence = tile.sequence;
    const Band& band = call.scoring.band;
    const int first = tile.first + warp_row, last = first + Shape::kWarpRows - 1;
    const int head = unsigned(tile.lane) / unsigned(call.size.heads / call.size.kv_heads);
    if (threadIdx.x % kWarpSize == 0) {
      view() = {sequence.keys_seen(band, last, first), seen().end, first,
                call.k.row<T>(sequence.batch, head, sequence.key_start),
                call.v.row<T>(sequence.batch, head, sequence.key_start)};
    }
    __syncwarp();
    take_step();
  }

  // The warp's first.
  __device__ __forceinline__ int row(int band = 0) const { return view().row + 16 * band; }
  __device__ __forceinline__ Rows held(int index) const {
    return values.from(kStep + index * Shape::kHeld);
  }
  __device__ __forceinline__ ScorePlace place(int band = 0) const {
    return {tile_.lane, row(band), key_};
  }
  __device__ __forceinline__ HeadRows<T> own(const Heads& tensor, int depth) const {
    return of_queries<T>(tensor, tile_.sequence, tile_.lane, depth);
  }

  __device__ __forceinline__ void hold(int index, const Heads& tensor, int depth) const {
    own(tensor, depth).template copy<Shape::kHeld>(held(index), tile_.first);
  }

  // After the last step they fetch zeros, which saves a branch.
  __device__ __forceinline__ void fetch_keys(Step step) const {
    fetch(keys, view().keys, call_.k.row_stride, call_.size.depth, step);
  }
  __device__ __forceinline__ void fetch_values(Step step) const {
    fetch(values, view().values, call_.v.row_stride, call_.size.value_depth, step);
  }

  __device__ __forceinline__ bool advance() {
    if (!has_more()) return false;
    take_step();
    return true;
  }

  template <class Meanwhile>
  __device__ __forceinline__ void find_scores(typename Shape::Scores& scores,
                                              Meanwhile meanwhile) const {
    add_dot_products<T, Shape::kLead>(scores, held(0).from(warp_row), keys, meanwhile);
    make_scores<Shape, false>(scores, call_.scoring, tile_.sequence, place(), is_altered_,
                              key_ < view().clear.begin || key_ + kStep > view().clear.end);
  }

 private:
  __device__ __forceinline__ void take_step() {
    key_ = walk_.position(), is_altered_ = walk_.is_altered();
    advanced_ = walk_.advance(states());
  }

  __device__ __forceinline__ bool has_more() const {
    // A plain walk's end then needs no register.
    return Shape::kGeneral ? advanced_ : key_ + kStep < view().end;
  }

  __device__ __forceinline__ Range rows() const {
    return {tile_.first, min(tile_.first + Shape::kHeld, tile_.sequence.queries)};
  }

  __device__ __forceinline__ Range seen() const {
    return tile_.sequence.keys_seen(call_.scoring.band, tile_.first, rows().end - 1);
  }

  __device__ __forceinline__ auto states() const {
    return [this](Range range) {
      return state_of(call_.scoring.mask, tile_.sequence.batch, tile_.lane, rows(), range);
    };
  }

  __device__ __forceinline__ WarpView& view() const {
    return block_memory<typename Shape::Shared>()->views[warp_];
  }

  __device__ __forceinline__ void fetch(Rows target, const void* first, int64_t stride, int depth,
                                        Step step) const {
    const bool of_next = step == Step::kNext;
    const int key = of_next ? walk_.position() : key_;
    target.template fill<kStep, kThreads>(static_cast<const T*>(first) + key * stride, stride,
                                          of_next && !has_more() ? 0 : tile_.sequence.keys - key,
                                          depth);
  }

  const AttentionCall& call_;
  const Tile& tile_;
  TileWalk<kStep, Shape::kGeneral> walk_;
  int key_;
  bool is_altered_, advanced_;
};

}  // namespace hpc::attention::portable
