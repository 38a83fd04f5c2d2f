// What the three kernels share: the shape of a block, and the way from products to scores.
#pragma once

#include "attention/portable/portable.h"
#include "attention/rows.cuh"
#include "attention/schedule.cuh"
#include "attention/sm80/products.cuh"
#include "core/launch.cuh"

namespace hpc::attention::portable {

using namespace attention::sm80;

constexpr int kWarps = 4, kThreads = kWarps * kWarpSize;

// `kResident` blocks share the registers. A step's copies start `kLead` columns into a product:
// later hides more, but takes more registers.
template <class Element, int kHeadDepth, Kind kOwnKind, int kWarpBands, int kStepRows,
          int kResidentBlocks, int kLeadColumns, bool kPadded = false>
struct BlockShape {
  using T = Element;
  using Rows = SharedRows<kHeadDepth, kPadded>;
  static constexpr int kDepth = kHeadDepth, kBands = kWarpBands, kStep = kStepRows;
  static constexpr int kWarpRows = 16 * kBands, kCount = kStep / 2, kResident = kResidentBlocks;
  static constexpr Kind kKind = kOwnKind;
  static constexpr bool kGeneral = kKind == Kind::kGeneral, kMayDrop = kKind != Kind::kPlain;
  static constexpr int kLead = kLeadColumns;
  using Scores = float[kBands][kCount];
  using Rounded = RoundedBand<kCount>[kBands];
  using Sums = float[kBands][kDepth / 2];

  static __device__ __forceinline__ bool drops(const Dropout& dropout) {
    return kGeneral ? dropout.is_on() : kMayDrop;
  }

  // Where a walk starts: masks and dropout are read in aligned groups.
  static __device__ __forceinline__ int aligned(int begin) {
    return begin - begin % (kGeneral ? kStep : kMayDrop ? 16 : 1);
  }
};

template <class Call>
struct Arguments {
  Call call;
  Schedule schedule;
  Dropout dropout;
  Parts parts;
};

// The shuffle tells the compiler that a branch on it parts no lanes.
__device__ __forceinline__ int warp_index() {
  return __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
}

template <class Shared = char>
__device__ __forceinline__ Shared* block_memory() {
  extern __shared__ __align__(1024) char portable_shared[];
  return reinterpret_cast<Shared*>(portable_shared);
}

// One head of one sequence, in a tensor.
template <class T>
struct HeadRows {
  const Heads& tensor;
  int batch, head, start, count, depth;

  template <int kRows, class Rows>
  __device__ __forceinline__ void copy(Rows target, int first, bool exists = true) const {
    target.template fill<kRows, kThreads>(tensor.row<T>(batch, head, start + first),
                                          tensor.row_stride, exists ? count - first : 0, depth);
  }

  // The band whose first row is `first`.
  template <int kCount>
  __device__ __forceinline__ void store(const float (&sums)[kCount], float2 factors,
                                        int first) const {
    const int row = first + lane_row();
    store_rows<T>(sums, factors, tensor, tensor.offset(batch, head, start + row), count - row,
                  depth);
  }
};

template <class T>
__device__ __forceinline__ HeadRows<T> of_queries(const Heads& tensor, const Sequence& sequence,
                                                  int head, int depth) {
  return {tensor, sequence.batch, head, sequence.query_start, sequence.queries, depth};
}

template <class T>
__device__ __forceinline__ HeadRows<T> of_keys(const Heads& tensor, const Sequence& sequence,
                                               int head, int depth) {
  return {tensor, sequence.batch, head, sequence.key_start, sequence.keys, depth};
}

template <bool kTransposed>
__device__ __forceinline__ ScorePlace place_of_band(ScorePlace place, int band) {
  (kTransposed ? place.key : place.row) += 16 * band;
  return place;
}

// A plain kernel leaves the scale to the exponential.
template <class Shape, bool kTransposed>
__device__ __forceinline__ void make_scores(typename Shape::Scores& products,
                                            const Scoring& scoring, const Sequence& sequence,
                                            ScorePlace place, bool is_altered, bool crosses_band) {
  using T = typename Shape::T;
  if constexpr (Shape::kGeneral) {
#pragma unroll
    for (int band = 0; band < Shape::kBands; ++band) {
      scale_and_cap<T>(products[band], scoring);
      if (!is_altered || scoring.mask.kind == MaskKind::kNone) continue;
      const ScorePlace own = place_of_band<kTransposed>(place, band);
      if constexpr (kTransposed) {
        add_transposed_mask<T>(products[band], scoring.mask, sequence, own);
      } else {
        add_mask<T>(products[band], scoring.mask, sequence, own);
      }
    }
  }
  if (!crosses_band) return;
#pragma unroll
  for (int band = 0; band < Shape::kBands; ++band) {
    hide_outside_band<kTransposed>(products[band], scoring.band, sequence,
                                   place_of_band<kTransposed>(place, band));
  }
}

// Every copy so far has landed, and every warp is done with what it read before.
__device__ __forceinline__ void await_copies() {
  close_copy_group();
  await_copy_groups<0>();
  __syncthreads();
}

template <class Pass, class Call>
__global__ void __launch_bounds__(kThreads, Pass::kResident)
    attention_kernel(const __grid_constant__ Arguments<Call> arguments) {
  await_prior_kernels();
  Tile dealt;
  if (!arguments.schedule.deal(blockIdx.x, 0, dealt)) return;
  // The passes have no registers to spare for it.
  Tile& tile = block_memory<typename Pass::Shared>()->tile;
  if (threadIdx.x == 0) tile = dealt;
  __syncthreads();
  Pass::run(arguments, tile);
  // The last step fetched zeros, which must land while the memory is still the block's.
  close_copy_group();
  await_copy_groups<0>();
}

}  // namespace hpc::attention::portable
