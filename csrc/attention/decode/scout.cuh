// Goes ahead of a warp along its block's share, and asks L2 for what the warp will load. That keeps
// memory busy while the kernel before this one ends, and between key heads.
#pragma once

#include "attention/decode/shares.cuh"

namespace hpc::attention::decode {

constexpr int kFetchBytes = 64;

template <class T>
__device__ __forceinline__ void ask_for_lines(const T* row, int depth, int first, int step) {
#pragma unroll 1
  for (int byte = first * kFetchBytes; byte < depth * sizeof(T); byte += step * kFetchBytes) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(reinterpret_cast<const char*>(row) + byte));
  }
}

template <class T>
__device__ __forceinline__ void ask_for_queries(const RowTile& tile, const Place& place) {
  const int row = threadIdx.x / 2;
  if (row >= tile.rows) return;
  ask_for_lines(tile.job.call.q.row<T>(place.batch, tile.head(place.head, row), tile.query(row)),
                tile.job.call.size.depth, threadIdx.x % 2, 2);
}

template <class T>
__device__ __forceinline__ void ask_for_step(const Job& job, const CacheSide& side, Slot slot, int head, int rows) {
  if (!side.is_packed) return;
  const int lane = threadIdx.x % kWarpSize;
  rows = min(rows, job.call.cache.paging.page_size - slot.row);
  const T* first = side.planes.row<T>(slot.page, head, slot.row);
#if __CUDA_ARCH__ >= 900
  if (side.planes.row_stride == side.depth && !job.shape.by_lines) {
    if (lane == 0) {
      asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first),
                   "r"(rows * side.depth * int{sizeof(T)}));
    }
    return;
  }
#endif
  if (lane / 2 < rows) ask_for_lines(first + lane / 2 * side.planes.row_stride, side.depth, lane % 2, 2);
}

template <class T>
__device__ __forceinline__ void ask_for_head(const RowTile& tile, const Place& place, const Request& request, Range rounds) {
  const Job& job = tile.job;
  const Range keys = request.keys(job, rounds);
  const int end = min(keys.end, request.cached);
#pragma unroll 1
  for (int key = keys.begin + threadIdx.x / kWarpSize * kStepKeys; key < end; key += job.shape.warps * kStepKeys) {
    const Slot slot = Slot::of<true>(job, place.batch, key);
    if (!slot.exists(job.call.cache.paging)) continue;
    ask_for_step<T>(job, job.call.cache.k, slot, place.head, min(end - key, kStepKeys));
    ask_for_step<T>(job, job.call.cache.v, slot, place.head, min(end - key, kStepKeys));
  }
  if (job.shape.early) ask_for_queries<T>(tile, place);
}

template <class T>
class Scout {
 public:
  __device__ __forceinline__ Scout(const RowTile& tile, const Shares& shares)
      : job_(tile.job), tile_(tile), shares_(shares) {}

  __device__ __forceinline__ void start(const Stretch& stretch) {
    at_ = stretch, steps_ = 0;
    look_up();
  }

  // Passes all rounds before `wanted.end`. No round is asked for twice.
  __device__ __forceinline__ void ask_for(Range wanted, int reach) {
#pragma unroll 1
    while (at_.rounds.begin < min(wanted.end, at_.rounds.end)) {
      if (at_.rounds.begin >= max(wanted.begin, asked_) && steps_ < reach) {
        if (steps_ == 0 && threadIdx.x < kWarpSize) ask_for_queries<T>(tile_, at_.place);
        if (slot_.exists(job_.call.cache.paging)) {
          ask_for_step<T>(job_, job_.call.cache.k, slot_, at_.place.head, rows_);
          ask_for_step<T>(job_, job_.call.cache.v, slot_, at_.place.head, rows_);
        }
        asked_ = at_.rounds.begin + 1;
      }
      ++steps_;
      if (++at_.rounds.begin == at_.place.start + at_.request.cost) {
        shares_.leave_head(at_);
        steps_ = 0;
      }
      look_up();
    }
  }

 private:
  // A step early, which hides the table's latency.
  __device__ __forceinline__ void look_up() {
    const int round = at_.rounds.begin - at_.place.start;
    const auto [begin, end] = at_.request.keys(job_, {round, round + 1});
    const int key = begin + threadIdx.x / kWarpSize * kStepKeys;
    rows_ = min(min(end, at_.request.cached) - key, kStepKeys);
    const bool is_due = at_.rounds.begin < at_.rounds.end && key >= 0 && rows_ > 0;
    slot_ = is_due ? Slot::of<true>(job_, at_.place.batch, key) : Slot{-1};
  }

  const Job& job_;
  const RowTile& tile_;
  const Shares& shares_;
  Stretch at_;
  Slot slot_;
  int rows_, steps_ = 0, asked_ = 0;
};

}  // namespace hpc::attention::decode
