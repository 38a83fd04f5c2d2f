// Reads an explicit mask: its values, and the states that let a kernel skip whole tiles.
#pragma once

#include <cmath>
#include <tuple>

#include "attention/sequence.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::attention {

template <MaskKind kKind>
using MaskValue = std::tuple_element_t<int(kKind) - 1, std::tuple<uint8_t, bf16, fp16, float>>;

template <class M>
__device__ __forceinline__ float mask_addend(float value) {
  if constexpr (sizeof(M) == 1) return value != 0.0f ? 0.0f : -INFINITY;
  return value;
}

// Calls body<M>() with the type of the mask's values, beside heads of type T.
template <class T, class Body>
__device__ __forceinline__ void with_mask_type(const Mask& mask, Body body) {
  if (mask.kind == MaskKind::kBoolean) {
    body.template operator()<uint8_t>();
  } else if (sizeof(T) == 4 || mask.kind == MaskKind::kFp32) {
    body.template operator()<float>();
  } else {
    body.template operator()<T>();
  }
}

// The states of all the blocks that a rectangle of scores touches, joined.
__device__ __forceinline__ int state_of(const Mask& mask, int batch, int head, Range rows,
                                        Range keys) {
  if (!mask.states.data) return kVisible | mask.exists() * kAltered;
  int state = 0;
#pragma unroll 1
  for (int band = rows.begin / kMaskBlock; band * kMaskBlock < rows.end; ++band) {
    const uint8_t* states = mask.states.row<uint8_t>(batch, head, band);
#pragma unroll 1
    for (int i = keys.begin / kMaskBlock; i * kMaskBlock < keys.end; ++i) state |= states[i];
  }
  return state;
}

// Steps through a range in tiles, as a whole warp, and passes over those that the mask hides. There
// is always a first step, even if nothing in it is visible.
template <int kStep, bool kGeneral>
class TileWalk {
 public:
  TileWalk() = default;

  // `state(range)` is the mask's state for the part of the range that a tile covers.
  template <class State>
  __device__ __forceinline__ TileWalk(Range range, State state)
      : at_(range.begin), end_(range.end) {
    if constexpr (kGeneral) {
      // Masks and dropout are read in aligned groups.
      at_ -= at_ % kStep;
      const int first = at_;
      survey(state);
      if (!seek(state)) at_ = first, end_ = 0, visible_ = 1, altered_ = 1;
    }
  }

  __device__ __forceinline__ int position() const { return at_; }
  __device__ __forceinline__ bool is_altered() const { return kGeneral && altered_ & 1; }

  template <class State>
  __device__ __forceinline__ bool advance(State state) {
    if constexpr (kGeneral) {
      visible_ &= ~1u;
      return seek(state);
    } else {
      return (at_ += kStep) < end_;
    }
  }

 private:
  template <class State>
  __device__ __forceinline__ void survey(State state) {
    const int begin = at_ + threadIdx.x % kWarpSize * kStep;
    const int own = begin < end_ ? state(Range{begin, min(begin + kStep, end_)}) : 0;
    visible_ = __ballot_sync(kFullWarp, own & kVisible);
    altered_ = __ballot_sync(kFullWarp, own & kAltered);
    surveyed_ = at_ + kWarpSize * kStep;
  }

  template <class State>
  __device__ __forceinline__ bool seek(State state) {
#pragma unroll 1
    while (!visible_) {
      if (surveyed_ >= end_) return false;
      at_ = surveyed_;
      survey(state);
    }
    const int skipped = __ffs(visible_) - 1;
    at_ += skipped * kStep, visible_ >>= skipped, altered_ >>= skipped;
    return true;
  }

  int at_, end_, surveyed_;
  uint32_t visible_, altered_;  // Bit 0 is the current tile's.
};

}  // namespace hpc::attention
