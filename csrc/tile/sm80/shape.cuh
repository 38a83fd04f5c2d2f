// How a block cuts its tile among its warps, and what it needs of shared memory.
#pragma once

#include <algorithm>

#include "core/rows.h"
#include "tile/sm80/instructions.cuh"

namespace hpc::sm80 {

constexpr int kFragmentRows = 16;
constexpr int kSliceBytes = 32;  // The depth of a fragment.
constexpr int kQuad = 4;         // The neighbouring sums that a thread finishes together.
constexpr int kMaxCluster = 8;

// All are powers of two but `stages`.
struct Cut {
  int rows, columns;
  int depth;  // Of a stage.
  int warps_m, warps_n, warps_k;
  int stages;
  int blocks;  // That a multiprocessor's registers must have room for.
  // Without this, every line of a factor must start on a 16-byte boundary, and so must `first_k`.
  bool any_alignment = true;

  bool operator==(const Cut&) const = default;
};

// A factor's part of a stage: its tile, then the pack that each line may overflow into.
template <class E>
constexpr int factor_bytes(const Cut& cut, int rows) {
  return rows * cut.depth * sizeof(E) + cut.any_alignment * kPackBytes * std::max(rows, cut.depth);
}

// T is bf16, fp16, tf32 or float.
template <class T, Cut kCut_>
struct Shape {
  using Type = T;
  using Element = Stored<T>;
  static constexpr Cut kCut = kCut_;
  static constexpr int kRows = kCut.rows, kColumns = kCut.columns, kDepth = kCut.depth;
  static constexpr int kWarps = kCut.warps_m * kCut.warps_n * kCut.warps_k;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kWarpRows = kRows / kCut.warps_m, kWarpColumns = kColumns / kCut.warps_n;
  // A large tile is written for throughput, and the others for latency.
  static constexpr bool kIsLarge = kRows * kColumns > 64 * 64;

  static constexpr int kABytes = factor_bytes<Element>(kCut, kRows);
  static constexpr int kStageBytes = kABytes + factor_bytes<Element>(kCut, kColumns);

  // The sums then take the stages' place: a padded tile for each warp along K.
  static constexpr int kLineFloats = kColumns + kQuad, kPartFloats = kRows * kLineFloats;
  static constexpr int kSumBytes = kCut.warps_k * kPartFloats * sizeof(float);
  // A pass gives each thread a quad of them.
  static constexpr int kPassRows = kThreads * kQuad / kColumns;
  static constexpr int kPasses = ceil_div(kRows, kPassRows);

  // After all that in a cluster: a barrier for each warp, and the quads that other blocks send.
  static constexpr int kInboxBarrierBytes = 128;
  static constexpr int kInboxBytes =
      kInboxBarrierBytes + std::max(kWarps, kMaxCluster) * kPasses * kWarpSize * kPackBytes;

  // For ranges of K up to `depth`, and without the inbox.
  static constexpr int shared_bytes(int64_t depth = INT32_MAX) {
    const int stages = std::min<int64_t>(kCut.stages, ceil_div(depth, kDepth));
    return std::max(stages * kStageBytes, kSumBytes);
  }

  // The calling warp's place in the cut.
  static __device__ __forceinline__ unsigned warp_row() {
    return warp() % kCut.warps_m * kWarpRows;
  }
  static __device__ __forceinline__ unsigned warp_column() {
    return warp() / kCut.warps_m % kCut.warps_n * kWarpColumns;
  }
  static __device__ __forceinline__ unsigned warp_part() {
    return kCut.warps_k > 1 ? warp() / (kCut.warps_m * kCut.warps_n) : 0;
  }
  static __device__ __forceinline__ unsigned warp() { return threadIdx.x / kWarpSize; }
};

}  // namespace hpc::sm80
