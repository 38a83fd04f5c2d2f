// A block keeps to one head, and walks through a slice of the batch while the next window loads.
// Each of its warps has 16 queries and all the keys.
#pragma once

#include "attention/rows.cuh"
#include "attention/short/window.h"
#include "attention/sm80/products.cuh"
#include "core/launch.cuh"

namespace hpc::attention::window {

using namespace sm80;

constexpr int kSide = 64, kScores = kSide / 2, kThreads = kSide / 16 * kWarpSize;

template <class Element, int kHeadDepth, bool kIsGeneral>
struct Shape {
  using T = Element;
  using Rows = SharedRows<kHeadDepth>;
  static constexpr int kDepth = kHeadDepth, kTensorBytes = kSide * Rows::kRowBytes;
  static constexpr bool kGeneral = kIsGeneral;

  static __device__ __forceinline__ Rows tensor(uint32_t stage, int index) {
    return {stage + index * kTensorBytes};
  }

  static __device__ __forceinline__ void fill(Rows target, const Heads& source, int batch, int head,
                                              int rows, int depth) {
    target.template fill<kSide, kThreads>(source.row<T>(batch, head, 0), source.row_stride, rows,
                                          depth);
  }

  // As a stage's first three tensors.
  static __device__ __forceinline__ void fill_inputs(uint32_t stage, const AttentionCall& call,
                                                     int batch, int head) {
    const AttentionSize& size = call.size;
    fill(tensor(stage, 0), call.q, batch, head, size.queries, size.depth);
    fill(tensor(stage, 1), call.k, batch, head, size.keys, size.depth);
    fill(tensor(stage, 2), call.v, batch, head, size.keys, size.value_depth);
  }

  // Adds to zeros. Plain scores leave the scale to the exponential.
  static __device__ __forceinline__ void make_scores(float (&scores)[1][kScores], uint32_t stage,
                                                     const AttentionCall& call,
                                                     const Sequence& sequence, ScorePlace place) {
    const Scoring& scoring = call.scoring;
    add_dot_products<T>(scores, tensor(stage, 0).from(place.row), tensor(stage, 1));
    if constexpr (kGeneral) {
      scale_and_cap<T>(scores[0], scoring);
      if (scoring.mask.kind != MaskKind::kNone)
        add_mask<T>(scores[0], scoring.mask, sequence, place);
    }
    hide_outside_band(scores[0], scoring.band, sequence, place);
  }
};

__device__ __forceinline__ uint32_t block_memory() {
  extern __shared__ __align__(128) char window_shared[];
  return shared_address(window_shared);
}

__device__ __forceinline__ ScorePlace warp_place(const AttentionSize& size) {
  return {int(blockIdx.x % size.heads), __shfl_sync(kFullWarp, int(threadIdx.x) / 32 * 16, 0), 0};
}

// Calls `load(stage, batch)` one window ahead of `compute(stage, batch)`.
template <int kStageBytes, class Load, class Compute>
__device__ __forceinline__ void walk_batch(uint32_t stages, const AttentionSize& size, int slices,
                                           Load load, Compute compute) {
  int batch = blockIdx.x / size.heads;
  await_prior_kernels();
  load(stages, batch);
#pragma unroll 1
  for (uint32_t own = 0; batch < size.batch; batch += slices, own ^= kStageBytes) {
    close_copy_group();
    await_copy_groups<0>();
    __syncthreads();
    if (batch + slices < size.batch) load(stages + (own ^ kStageBytes), batch + slices);
    compute(stages + own, batch);
  }
}

// A block that has only one window needs only one stage.
inline LaunchShape launch_shape(const AttentionSize& size, const Tiling& tiling, int stage_bytes,
                                int other_bytes = 0) {
  return {int64_t{tiling.slices} * size.heads, kThreads,
          (tiling.slices < size.batch ? 2 : 1) * stage_bytes + other_bytes};
}

template <class Body>
void dispatch_shape(DType dtype, const Tiling& tiling, Body body) {
  dispatch_half(dtype, [&]<class T>() {
    dispatch_value<32, 64, 128>(tiling.depth, [&]<int kDepth>() {
      if (tiling.general) return body(Shape<T, kDepth, true>());
      body(Shape<T, kDepth, false>());
    });
  });
}

}  // namespace hpc::attention::window
