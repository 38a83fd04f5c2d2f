// A counting sort. Each warp owns a run of slots, and places them in order, after those that
// earlier warps and blocks have for the same expert.
#include <cub/block/block_scan.cuh>

#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"
#include "moe/dispatch.h"

namespace hpc {
namespace {

constexpr int kWarps = 8, kThreads = kWarps * kWarpSize;
constexpr int kRoundsInFlight = 4;
constexpr int kNoExpert = -1;

// Calls `visit(slot, expert)` as a whole warp, 32 slots at a time. Slots past the run have no
// expert.
template <class Visit>
__device__ __forceinline__ void visit_run(const SortParams& params, Visit visit) {
  const ExpertOrder& order = params.order;
  const int length = kWarpSize * ceil_div<int>(order.slots, gridDim.x * kThreads);
  const int start = (blockIdx.x * kWarps + threadIdx.x / kWarpSize) * length;
  const int end = min(start + length, order.slots), lane = threadIdx.x % kWarpSize;
  for (int first = start; first < end; first += kRoundsInFlight * kWarpSize) {
    int64_t ids[kRoundsInFlight];
#pragma unroll
    for (int i = 0; i < kRoundsInFlight; ++i) {
      const int slot = first + i * kWarpSize + lane;
      ids[i] = slot >= end       ? kNoExpert
               : params.wide_ids ? static_cast<const int64_t*>(params.expert_ids)[slot]
                                 : static_cast<const int*>(params.expert_ids)[slot];
    }
#pragma unroll
    for (int i = 0; i < kRoundsInFlight; ++i) {
      if (first + i * kWarpSize >= end) break;
      const bool names_expert = ids[i] >= 0 && ids[i] < order.experts;
      visit(first + i * kWarpSize + lane, names_expert ? static_cast<int>(ids[i]) : kNoExpert);
    }
  }
}

// Fills `counts[warp][expert]`, and returns this warp's line.
__device__ __forceinline__ int* count_runs(const SortParams& params, int* counts) {
  int* own = counts + threadIdx.x / kWarpSize * params.order.experts;
  for (int i = threadIdx.x % kWarpSize; i < params.order.experts; i += kWarpSize) own[i] = 0;
  __syncwarp();
  await_prior_kernels();
  visit_run(params, [&](int, int expert) {
    if (expert != kNoExpert) atomicAdd(&own[expert], 1);
  });
  __syncthreads();
  return own;
}

__device__ __forceinline__ int block_count(const int* counts, int experts, int expert) {
  int total = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) total += counts[warp * experts + expert];
  return total;
}

__global__ void __launch_bounds__(kThreads) count_kernel(const SortParams params) {
  extern __shared__ int counts[];
  const int experts = params.order.experts;
  count_runs(params, counts);
  for (int expert = threadIdx.x; expert < experts; expert += kThreads) {
    params.counts()[blockIdx.x * experts + expert] = block_count(counts, experts, expert);
  }
}

// Turns each warp's count for an expert into the first row that it may give out.
__device__ __forceinline__ void find_first_rows(const SortParams& params, int* counts) {
  using Scan = cub::BlockScan<int, kThreads, cub::BLOCK_SCAN_WARP_SCANS>;
  __shared__ Scan::TempStorage storage;
  const int experts = params.order.experts;
  for (int first = 0, rows_so_far = 0; first < experts; first += kThreads) {
    const int expert = first + threadIdx.x;
    int total = 0, in_earlier_blocks = 0;
    if (expert < experts && gridDim.x == 1) {
      total = block_count(counts, experts, expert);
    } else if (expert < experts) {
#pragma unroll 16
      for (int block = 0; block < gridDim.x; ++block) {
        const int count = params.counts()[block * experts + expert];
        total += count;
        in_earlier_blocks += block < blockIdx.x ? count : 0;
      }
    }
    int start, rows;
    Scan(storage).ExclusiveSum(total, start, rows);
    start += rows_so_far;
    rows_so_far += rows;
    if (expert < experts) {
      if (blockIdx.x == 0) params.order.ends()[expert] = start + total;
      start += in_earlier_blocks;
#pragma unroll
      for (int warp = 0; warp < kWarps; ++warp) {
        const int count = counts[warp * experts + expert];
        counts[warp * experts + expert] = start;
        start += count;
      }
    }
    __syncthreads();
  }
}

__global__ void __launch_bounds__(kThreads) place_kernel(const SortParams params) {
  extern __shared__ int counts[];
  const ExpertOrder& order = params.order;
  int* next_rows = count_runs(params, counts);
  find_first_rows(params, counts);
  visit_run(params, [&](int slot, int expert) {
    const unsigned alike = __match_any_sync(kFullWarp, expert);
    const int rank = __popc(alike & ((1u << threadIdx.x % kWarpSize) - 1));
    const int row = expert == kNoExpert ? -1 : next_rows[expert] + rank;
    __syncwarp();
    if (row >= 0) {
      order.tokens()[row] = slot / order.k;
      if (rank == 0) next_rows[expert] = row + __popc(alike);
    }
    if (slot < order.slots) order.rows()[slot] = row;
    __syncwarp();
  });
}

}  // namespace

void moe_sort(const Context& context, const SortParams& params) {
  const LaunchShape shape{params.blocks, kThreads,
                          kWarps * params.order.experts * int{sizeof(int)}};
  if (params.blocks > 1) launch<count_kernel>(context, shape, params);
  launch<place_kernel>(context, shape, params);
}

}  // namespace hpc
