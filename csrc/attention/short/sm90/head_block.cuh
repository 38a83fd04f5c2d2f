// A persistent block. One warp loads whole heads, and two warpgroups take their tiles of 64 rows
// in turn, which keeps one's arithmetic beside the other's products. A last tile reads on into
// whatever follows its tensor, for rows that are thrown away.
#pragma once

#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED
#include "attention/rows.cuh"
#include "attention/short/sm90/whole_head.h"
#include "attention/sm90/products.cuh"
#include "attention/sm90/roles.cuh"
#include "core/launch.cuh"

namespace hpc::attention::sm90::whole_head {

constexpr int kDepth = 64, kTileRows = 64;
constexpr int kGroups = 2, kConsumerWarps = 4 * kGroups;
constexpr int kThreads = (kConsumerWarps + 4) * kWarpSize;

// A head's tensors, in order.
enum Tensor { kQ, kK, kV, kGrad };

template <int kWidth, int kTensors>
struct alignas(1024) Stage {
  char tensors[kTensors][kWidth * kBoxBytes];

  template <bool kSumsRows>
  __device__ __forceinline__ Operand<kWidth, kSumsRows> whole(Tensor tensor) const {
    return Operand<kWidth, kSumsRows>::at(tensors[tensor]);
  }

  __device__ __forceinline__ Operand<kWidth, false> tile(Tensor tensor, int first_row) const {
    return whole<false>(tensor).moved(kBoxBytes, first_row);
  }

  static __device__ __forceinline__ void prefetch(const HeadsMap (&maps)[kTensors], int batch,
                                                  int head) {
#pragma unroll
    for (const HeadsMap& map : maps) map.prefetch(0, map.place(batch, head, 0, 0, 0));
  }

  // For one thread.
  __device__ __forceinline__ void load(const HeadsMap (&maps)[kTensors], Pipeline& ring, int batch,
                                       int head) {
    uint64_t* full = ring.acquire(sizeof(tensors));
#pragma unroll
    for (int i = 0; i < kTensors; ++i)
      maps[i].load(tensors[i], full, 0, maps[i].place(batch, head, 0, 0, 0));
  }
};

template <class Body>
__device__ __forceinline__ void for_own_heads(const AttentionSize& size, Body body) {
#pragma unroll 1
  for (unsigned index = blockIdx.x; index < size.batch * size.heads; index += gridDim.x)
    body(int(index / size.heads), int(index % size.heads));
}

// `turn` counts the block's tiles, so that odd numbers of them even out.
template <class Body>
__device__ __forceinline__ void for_own_tiles(int rows, int warp, unsigned& turn, Body body) {
#pragma unroll 1
  for (int first = (turn + warp / 4) % kGroups * kTileRows; first < rows;
       first += kGroups * kTileRows)
    body(first);
  turn += ceil_div(rows, kTileRows);
}

template <class Produce, class Consume>
__device__ __forceinline__ void take_roles(int warp, Produce produce, Consume consume) {
  await_prior_kernels();
  if (warp >= kConsumerWarps) {
    cutlass::arch::warpgroup_reg_dealloc<24>();
    if (warp == kConsumerWarps) produce();
  } else {
    cutlass::arch::warpgroup_reg_alloc<240>();
    consume();
  }
}

__device__ __forceinline__ bool hides_any(const Band& band) {
  return band.left != kFar || band.right != kFar;
}

// Mostly only the last 16 keys need a look.
template <int kCount>
__device__ __forceinline__ void hide_unseen(float (&scores)[kCount], const Band& band,
                                            const Sequence& sequence, int row) {
  constexpr int kLastKeys = 2 * kCount - 16;
  if (hides_any(band) || sequence.keys < kLastKeys) {
    hide_outside_band(scores, band, sequence, {0, row, 0});
  } else {
#pragma unroll
    for (int i = kLastKeys / 2; i < kCount; ++i) {
      if (column_of(i) >= sequence.keys - lane_column()) scores[i] = -INFINITY;
    }
  }
}

// The stage is full already, but ptxas moves nothing across the loop of a wait.
__device__ __forceinline__ void hold_order(Pipeline& ring) { ring.await_full(); }

template <int kCount>
__device__ __forceinline__ void await_sums(float (&sums)[kCount]) {
  cute::warpgroup_wait<0>();
  pin(sums);
}

}  // namespace hpc::attention::sm90::whole_head
