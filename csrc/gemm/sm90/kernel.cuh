// The persistent, warp-specialised kernel: one thread feeds a pipeline through the copy engine,
// and one or two warpgroups multiply 64 rows of the tile each.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "core/launch.cuh"
#include "gemm/sm90/gemm.h"
#include "tile/scheduler.cuh"
#include "tile/sm90/epilogue.cuh"
#include "tile/sm90/loader.cuh"
#include "tile/sm90/mma.cuh"
#include "tile/sm90/pipeline.cuh"
#include "tile/split_sum.cuh"

namespace hpc::sm90 {

struct GemmArguments {
  TileSource a, b, residual;
  Scheduler scheduler;
  ProductSize size;
  Epilogue epilogue;
  float* partials;
};

template <class T, int kTileM, int kTileN>
struct GemmBlock {
  static constexpr int kConsumerWarps = kTileM / kWarpRows;
  // A wide sum needs the producer's registers, which only a whole warpgroup can give up.
  static constexpr bool kTradesRegisters = kTileN > 128;
  static constexpr int kThreads = (kConsumerWarps + (kTradesRegisters ? 4 : 1)) * kWarpSize;
  static constexpr int kABytes = kTileM * kBoxBytes;
  static constexpr int kStageBytes = (kTileM + kTileN) * kBoxBytes;
  // The residual follows a tile's factors through the pipeline, in strips of 64 columns.
  static constexpr int kStrips = kTileN / kSquareSide;
  static constexpr int kStageStrips = kStageBytes / kABytes;

  // The stages follow it. hpc_ops/gemm/tilings.py knows the sizes.
  struct alignas(1024) Shared {
    WarpScratch<kTileN> scratch[kConsumerWarps];
    PipelineBarriers barriers;
  };

  const GemmArguments& arguments;
  Shared& shared;
  Pipeline pipeline;
  const Seat seat;
  const int first_unit;

  __device__ __forceinline__ char* stage() const {
    return reinterpret_cast<char*>(&shared + 1) + pipeline.stage() * kStageBytes;
  }

  template <class Visit>
  __device__ __forceinline__ void for_each_work(Visit visit) const {
    const Scheduler& scheduler = arguments.scheduler;
    for (int unit = first_unit; unit < scheduler.units(); unit += scheduler.tiling().clusters) {
      visit(scheduler.work(unit, seat));
    }
  }

  __device__ __forceinline__ bool has_residual(const Work& work) const {
    return arguments.epilogue.residual.data && work.partial < 0;
  }

  // Blocks in one row of the cluster share A, and those in one column share B.
  __device__ __forceinline__ Share a_share() const {
    const Tiling& tiling = arguments.scheduler.tiling();
    uint16_t receivers = 0;
    for (int i = 0; i < tiling.cluster_n; ++i) receivers |= 1 << (i * tiling.cluster_m + seat.row);
    return {seat.column, receivers};
  }

  __device__ __forceinline__ Share b_share() const {
    const int rows = arguments.scheduler.tiling().cluster_m;
    return {seat.row, static_cast<uint16_t>(((1 << rows) - 1) << (seat.column * rows))};
  }

  __device__ __forceinline__ void prefetch() const {
    const Work work = arguments.scheduler.work(first_unit, seat);
    const int steps = min(work.steps, arguments.scheduler.tiling().prefetched);
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
      const int k = (work.first_step + step) * kSquareSide;
      arguments.a.prefetch<kTileM>(work.batch, work.row, k, {seat.column});
      arguments.b.prefetch<kTileN>(work.batch, work.column, k, {seat.row});
    }
  }

  __device__ __forceinline__ void produce() {
    const Share a = a_share(), b = b_share();
    await_prior_kernels();
    for_each_work([&](const Work& work) {
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, pipeline.advance()) {
        const int k = (work.first_step + step) * kSquareSide;
        uint64_t* full = pipeline.acquire(kStageBytes);
        arguments.a.load<kTileM>(stage(), full, work.batch, work.row, k, a);
        arguments.b.load<kTileN>(stage() + kABytes, full, work.batch, work.column, k, b);
      }
      if (has_residual(work)) produce_residual(work);
    });
    pipeline.retire();
  }

  __device__ __forceinline__ void produce_residual(const Work& work) {
#pragma unroll 1
    for (int first = 0; first < kStrips; first += kStageStrips, pipeline.advance()) {
      const int strips = min(kStageStrips, kStrips - first);
      uint64_t* full = pipeline.acquire(strips * kABytes);
#pragma unroll 1
      for (int i = 0; i < strips; ++i) {
        arguments.residual.load<kTileM>(stage() + i * kABytes, full, work.batch, work.row,
                                        work.column + (first + i) * kSquareSide, {});
      }
    }
  }

  __device__ __forceinline__ void consume(int warp) {
    Accumulator<T, kTileN> sum;
    WarpEpilogue<T, kTileN> epilogue(arguments.epilogue, arguments.size, shared.scratch[warp],
                                     warp);
    await_prior_kernels();
    for_each_work([&](const Work& work) {
      if (work.partial < 0) epilogue.request_bias(work);
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step) {
        const uint32_t tiles = cute::cast_smem_ptr_to_uint(stage());
        pipeline.await_full();
        sum.multiply(tiles + warp / 4 * kSquareBytes, arguments.a.k_major(), tiles + kABytes,
                     arguments.b.k_major(), step > 0);
        sum.await_all_but_last();
        if (step > 0) pipeline.release_previous();
        pipeline.advance();
        if (epilogue.is_pending()) epilogue.drain();
      }
      epilogue.drain_all();
      sum.await_all();
      pipeline.release_previous();
      if (has_residual(work)) consume_residual(sum, epilogue);
      if (work.partial < 0) {
        epilogue.capture(sum, work);
      } else {
        epilogue.store_partial(sum, work, arguments.partials + work.partial * (kTileM * kTileN));
      }
    });
    epilogue.drain_all();
  }

  __device__ __forceinline__ void consume_residual(Accumulator<T, kTileN>& sum,
                                                   WarpEpilogue<T, kTileN>& epilogue) {
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip % kStageStrips == 0) pipeline.await_full();
      epilogue.add_residual(sum, strip, stage() + strip % kStageStrips * kABytes);
      if ((strip + 1) % kStageStrips == 0 || strip + 1 == kStrips) {
        // Orders these ordinary reads before the copy engine's next writes.
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        pipeline.advance();
        pipeline.release_previous();
      }
    }
  }
};

template <class T, int kTileM, int kTileN>
__global__ void __launch_bounds__((GemmBlock<T, kTileM, kTileN>::kThreads), 1)
    gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  using Block = GemmBlock<T, kTileM, kTileN>;
  extern __shared__ __align__(1024) char gemm_shared[];
  auto& shared = *reinterpret_cast<typename Block::Shared*>(gemm_shared);
  const Scheduler& scheduler = arguments.scheduler;
  Block block{arguments,
              shared,
              {shared.barriers, scheduler.tiling().stages, scheduler.cluster_size()},
              scheduler.seat_of(blockIdx.x),
              scheduler.cluster_of(blockIdx.x)};
  // The shuffle tells the compiler that the whole warp takes one branch.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  if (warp == Block::kConsumerWarps && cute::elect_one_sync()) {
    arguments.a.prefetch_map();
    arguments.b.prefetch_map();
  }
  block.pipeline.initialize(Block::kConsumerWarps);

  if (warp >= Block::kConsumerWarps) {
    if constexpr (Block::kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (warp == Block::kConsumerWarps && cute::elect_one_sync()) {
      block.prefetch();
      block.produce();
    }
  } else {
    if constexpr (Block::kTradesRegisters) cutlass::arch::warpgroup_reg_alloc<232>();
    block.consume(warp);
  }
}

template <class T, int kTileM, int kTileN>
void launch_gemm(const Context& context, const GemmArguments& arguments) {
  using Block = GemmBlock<T, kTileM, kTileN>;
  const Tiling& tiling = arguments.scheduler.tiling();
  const int cluster = arguments.scheduler.cluster_size();
  const int shared_bytes = sizeof(typename Block::Shared) + tiling.stages * Block::kStageBytes;
  launch<gemm_kernel<T, kTileM, kTileN>>(
      context, {tiling.clusters * cluster, Block::kThreads, shared_bytes, cluster}, arguments);
}

template <class T>
void gemm_in(const Context& context, const GemmParams& params) {
  const auto& [a, b, epilogue, partials, dtype, size, tiling] = params;
  require(tiling.stages >= 2 && tiling.stages <= kMaxStages, "from 2 to 16 stages");
  const GemmArguments arguments{
      {a, size.batch, size.m, size.k, tiling.tile_m, tiling.cluster_n},
      {b, size.batch, size.n, size.k, tiling.tile_n, tiling.cluster_m},
      epilogue.residual.data
          ? TileSource(epilogue.residual, size.batch, size.m, size.n, tiling.tile_m, 1)
          : TileSource(),
      {size, tiling, kSquareSide},
      size,
      epilogue,
      partials};
  if (tiling.tile_m == 64) {
    dispatch_value<64, 128>(tiling.tile_n,
                            [&]<int kTileN>() { launch_gemm<T, 64, kTileN>(context, arguments); });
  } else {
    dispatch_value<64, 128, 192, 256>(
        tiling.tile_n, [&]<int kTileN>() { launch_gemm<T, 128, kTileN>(context, arguments); });
  }
  sum_splits<T>(context, partials, arguments.scheduler, size, epilogue);
}

}  // namespace hpc::sm90
