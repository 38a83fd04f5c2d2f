// The persistent, warp-specialised kernel: two threads feed a pipeline through the copy engine, one
// for each factor, and one or two warpgroups multiply 64 rows of the tile each.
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

constexpr int kProducers = 2;

template <class T, int kTileM, int kTileN>
struct GemmBlock {
  using Sum = Accumulator<T, kTileN>;
  static constexpr int kConsumerWarps = kTileM / kWarpRows;
  // A wide sum needs the producers' registers, which only a whole warpgroup can give up.
  static constexpr bool kTradesRegisters = kTileN > 128;
  static constexpr int kThreads =
      (kConsumerWarps + (kTradesRegisters ? 4 : kProducers)) * kWarpSize;
  static constexpr int kABytes = kTileM * kBoxBytes;
  static constexpr int kStageBytes = (kTileM + kTileN) * kBoxBytes;
  // The residual follows a tile's factors through the pipeline, in strips of 64 columns.
  static constexpr int kStrips = kTileN / kSquareSide;
  static constexpr int kStageStrips = kStageBytes / kABytes;

  // The stages follow it. hpc_ops/gemm/routes/dense/tilings.py knows the sizes.
  struct alignas(1024) Shared {
    WarpScratch<kTileN> scratch[kConsumerWarps];
    PipelineBarriers barriers;
  };

  const GemmArguments& arguments;
  Shared& shared;
  Pipeline pipeline;
  const Scheduler& scheduler = arguments.scheduler;
  const Seat seat = scheduler.seat_of(blockIdx.x);

  __device__ __forceinline__ char* stage() const {
    return reinterpret_cast<char*>(&shared + 1) + pipeline.stage() * kStageBytes;
  }

  __device__ __forceinline__ bool has_residual(const Work& work) const {
    return arguments.epilogue.residual.data && work.partial < 0;
  }

  // Blocks in one row of the cluster share A, and those in one column share B.
  __device__ __forceinline__ Share a_share() const {
    const Tiling& tiling = scheduler.tiling();
    uint16_t receivers = 0;
#pragma unroll 1
    for (int i = 0; i < tiling.cluster_n; ++i) receivers |= 1 << (i * tiling.cluster_m + seat.row);
    return {seat.column, receivers};
  }

  __device__ __forceinline__ Share b_share() const {
    const int rows = scheduler.tiling().cluster_m;
    return {seat.row, static_cast<uint16_t>(((1 << rows) - 1) << (seat.column * rows))};
  }

  template <bool kIsA>
  __device__ __forceinline__ void produce() {
    constexpr int kRows = kIsA ? kTileM : kTileN;
    const TileSource& source = kIsA ? arguments.a : arguments.b;
    const Share share = kIsA ? a_share() : b_share();
    int unit = scheduler.cluster_of(blockIdx.x);
    Work work = scheduler.work(unit, seat);
    await_prior_kernels();
    do {
      source.stream<kRows>(work.batch, kIsA ? work.row : work.column, share, [&](auto load) {
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step, pipeline.advance()) {
          load(stage() + (kIsA ? 0 : kABytes), pipeline.acquire(source.tile_bytes()),
               (work.first_step + step) * kSquareSide);
        }
      });
      if (has_residual(work)) produce_residual(work, kIsA);
      work = scheduler.next(unit, seat);
    } while (work.steps);
    pipeline.retire();
  }

  // Both producers must arrive at every stage, though one of them loads it all.
  __device__ __forceinline__ void produce_residual(const Work& work, bool loads) {
    arguments.residual.stream<kTileM>(work.batch, work.row, {}, [&](auto load) {
#pragma unroll 1
      for (int first = 0; first < kStrips; first += kStageStrips, pipeline.advance()) {
        const int strips = loads ? min(kStageStrips, kStrips - first) : 0;
        uint64_t* full = pipeline.acquire(strips * arguments.residual.tile_bytes());
#pragma unroll 1
        for (int i = 0; i < strips; ++i) {
          load(stage() + i * kABytes, full, work.column + (first + i) * kSquareSide);
        }
      }
    });
  }

  __device__ __forceinline__ void consume(int warp) {
    Sum sum;
    WarpEpilogue<T, kTileN> epilogue(arguments.epilogue, arguments.size, shared.scratch[warp],
                                     warp);
    const TileAddress a = TileAddress::of(&shared + 1).offset(kSquareBytes, warp / 4);
    const TileAddress b = TileAddress::of(&shared + 1).offset(kABytes);
    const bool a_k_major = arguments.a.k_major(), b_k_major = arguments.b.k_major();
    int unit = scheduler.cluster_of(blockIdx.x);
    Work work = scheduler.work(unit, seat);
    int step = 0;
    const auto take_step = [&]<bool kAKMajor, bool kBKMajor>(auto meanwhile) {
      pipeline.await_full();
      sum.template multiply<kAKMajor, kBKMajor>(a.offset(kStageBytes, pipeline.stage()),
                                                b.offset(kStageBytes, pipeline.stage()), step > 0,
                                                meanwhile);
      sum.await_all_but_last();
      pipeline.release_previous(step > 0);
      pipeline.advance();
      ++step;
    };
    const auto step_and_drain = [&]<Activation kKind, bool kAKMajor, bool kBKMajor>() {
      // An activation's arithmetic is more than a step hides, so it is spread over the whole tile.
      int credit = 0;
#pragma unroll 1
      while (epilogue.is_pending() && step < work.steps) {
        credit += epilogue.kPieces;
        if (kKind == Activation::kNone || credit >= work.steps) {
          credit -= work.steps;
          take_step.template operator()<kAKMajor, kBKMajor>(
              [&](int phase) { epilogue.template drain<kKind>(phase); });
        } else {
          take_step.template operator()<kAKMajor, kBKMajor>([](int) {});
        }
      }
    };
    await_prior_kernels();
    for (;; step = 0) {
      epilogue.request_bias(work);
      if (epilogue.is_pending() && epilogue.has_whole_packs()) {
        with_flags(a_k_major, b_k_major, [&]<bool kAKMajor, bool kBKMajor>() {
          // To spare code, an activation is hidden only for a linear layer's usual layout.
          with_activation(arguments.epilogue.activation, [&]<Activation kKind>() {
            if constexpr (kKind == Activation::kNone || (kAKMajor && kBKMajor)) {
              step_and_drain.template operator()<kKind, kAKMajor, kBKMajor>();
            }
          });
        });
      }
      epilogue.flush();
      epilogue.aim_at(work);
      const Work next = scheduler.next(unit, seat);
      with_flags(a_k_major, b_k_major, [&]<bool kAKMajor, bool kBKMajor>() {
#pragma unroll 1
        while (step < work.steps) take_step.template operator()<kAKMajor, kBKMajor>([](int) {});
      });
      sum.await_all();
      pipeline.release_previous();
      if (has_residual(work)) consume_residual(sum, epilogue);
      if (work.partial < 0) {
        epilogue.capture(sum);
      } else {
        epilogue.store_partial(sum, work, arguments.partials + work.partial * (kTileM * kTileN));
      }
      if (next.steps == 0) break;
      work = next;
    }
    epilogue.flush();
  }

  __device__ __forceinline__ void consume_residual(Sum& sum, WarpEpilogue<T, kTileN>& epilogue) {
    epilogue.scale(sum);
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

// The grid has no more clusters than units of work.
template <class T, int kTileM, int kTileN>
__global__ void __launch_bounds__((GemmBlock<T, kTileM, kTileN>::kThreads), 1)
    gemm_kernel(const __grid_constant__ GemmArguments arguments) {
  using Block = GemmBlock<T, kTileM, kTileN>;
  extern __shared__ __align__(1024) char gemm_shared[];
  // A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t base = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(gemm_shared), 0);
  auto& shared = *static_cast<typename Block::Shared*>(__cvta_shared_to_generic(base));
  const int producer = warp - Block::kConsumerWarps;
  if (producer == 0) arguments.a.prefetch_map();
  if (producer == 1) arguments.b.prefetch_map();
  const Scheduler& scheduler = arguments.scheduler;
  Block block{
      arguments, shared, {shared.barriers, scheduler.tiling().stages, scheduler.cluster_size()}};
  block.pipeline.initialize(warp, kProducers, Block::kConsumerWarps);

  if (producer >= 0) {
    if constexpr (Block::kTradesRegisters) cutlass::arch::warpgroup_reg_dealloc<40>();
    if (producer == 0 && cute::elect_one_sync()) block.template produce<true>();
    if (producer == 1 && cute::elect_one_sync()) block.template produce<false>();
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
  sum_splits<T>(context, arguments.partials, arguments.scheduler, arguments.size,
                arguments.epilogue, shared_bytes);
}

template <class T>
void gemm_in(const Context& context, const GemmParams& params) {
  const auto& [a, b, epilogue, partials, dtype, size, tiling] = params;
  require(tiling.stages >= 2 && tiling.stages <= kMaxStages, "from 2 to 12 stages");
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
}

}  // namespace hpc::sm90
