// The dense product as a job of the Hopper block. Two threads feed the pipeline through the copy
// engine, one for each factor.
#pragma once

// CuTe leaves out the instructions for most widths unless it is asked.
#define CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED

#include "gemm/sm90/gemm.h"
#include "tile/sm90/block.cuh"
#include "tile/sm90/epilogue.cuh"
#include "tile/sm90/patch_walk.cuh"
#include "tile/split_sum.cuh"

namespace hpc::sm90 {

struct GemmArguments {
  TileSource a, b, residual;
  Scheduler scheduler;
  ProductSize size;
  Epilogue epilogue;
  SplitSums splits;
};

template <class T, int kTileM, int kTileN>
class DenseJob : public BlockShape<T, kTileM, kTileN>, public PatchWalk {
  using Shape = BlockShape<T, kTileM, kTileN>;
  using JobRing = Ring<Shape::kStageBytes>;
  using JobEpilogue = WarpEpilogue<T, kTileN>;

 public:
  using Shape::kABytes;
  using typename Shape::Sum;
  using Arguments = GemmArguments;
  static constexpr bool kDrainsRaggedRows = true;
  static constexpr int kProducerRegisters = 24;
  struct Shared {
    WarpScratch<kTileN> scratch[Shape::kConsumerWarps];
  };

  __device__ DenseJob(const Arguments& arguments, Shared& shared)
      : PatchWalk(arguments.scheduler), arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ void prepare(int producer) const {
    if (producer == 0) arguments_.a.prefetch_map();
    if (producer == 1) arguments_.b.prefetch_map();
  }

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer == 0 && cute::elect_one_sync()) load_factor<true>(ring);
    if (producer == 1 && cute::elect_one_sync()) load_factor<false>(ring);
  }

  template <class Body>
  __device__ __forceinline__ void with_majors(const Work&, Body body) const {
    with_flags(arguments_.a.k_major(), arguments_.b.k_major(), body);
  }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    hpc::with_activation(arguments_.epilogue.activation, body);
  }

  __device__ __forceinline__ JobEpilogue epilogue(int warp) {
    warp_ = warp;
    return {arguments_.epilogue, arguments_.size, shared_.scratch[warp], warp,
            arguments_.scheduler.tiles_overlap()};
  }

  __device__ __forceinline__ void finish(const Work& work, Sum& sum, JobEpilogue& epilogue,
                                         JobRing& ring) const {
    constexpr int kWarps = Shape::kConsumerWarps;
    if (work.partial >= 0) {
      if (!epilogue.is_idle()) arguments_.splits.publish(sum.values, work.partial * kWarps + warp_);
      return;
    }
    if (work.gathered >= 0 && !epilogue.is_idle()) {
      const Scheduler& scheduler = arguments_.scheduler;
      arguments_.splits.gather(sum.values, work.gathered * kWarps + warp_,
                               scheduler.part_stride() * kWarps, scheduler.tiling().splits - 1);
    }
    if (has_residual(work)) add_residual(sum, epilogue, ring);
    epilogue.capture(sum);
  }

 private:
  // The residual follows a tile's factors through the pipeline, in strips of 64 columns.
  static constexpr int kStrips = ceil_div(kTileN, kSquareSide);
  static constexpr int kStageStrips = Shape::kStageBytes / kABytes;

  __device__ __forceinline__ bool has_residual(const Work& work) const {
    return arguments_.epilogue.residual.data && work.partial < 0;
  }

  template <bool kIsA>
  __device__ __forceinline__ void load_factor(JobRing& ring) {
    constexpr int kRows = kIsA ? kTileM : kTileN;
    const TileSource& source = kIsA ? arguments_.a : arguments_.b;
    const Share share = kIsA ? a_share() : b_share();
    ring.feed(*this, [&](const Work& work) {
      source.stream<kRows>(work.batch, kIsA ? work.row : work.column, share, [&](auto load) {
        ring.fill(kIsA ? 0 : kABytes, source.tile_bytes(), work.first_step * kSquareSide,
                  work.steps, load);
      });
      if (has_residual(work)) load_residual(work, kIsA, ring);
    });
  }

  // Both producers must arrive at every stage, though one of them loads it all.
  __device__ __forceinline__ void load_residual(const Work& work, bool loads, JobRing& ring) const {
    arguments_.residual.stream<kTileM>(work.batch, work.row, {}, [&](auto load) {
#pragma unroll 1
      for (int first = 0; first < kStrips; first += kStageStrips, ring.advance()) {
        const int strips = loads ? min(kStageStrips, kStrips - first) : 0;
        uint64_t* full = ring.acquire(strips * arguments_.residual.tile_bytes());
#pragma unroll 1
        for (int i = 0; i < strips; ++i) {
          load(ring.memory() + i * kABytes, full, work.column + (first + i) * kSquareSide);
        }
      }
    });
  }

  static __device__ __forceinline__ void add_residual(Sum& sum, JobEpilogue& epilogue,
                                                      JobRing& ring) {
    epilogue.scale(sum);
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      if (strip % kStageStrips == 0) ring.await_full();
      epilogue.add_residual(sum, strip, ring.memory() + strip % kStageStrips * kABytes);
      if ((strip + 1) % kStageStrips == 0 || strip + 1 == kStrips) {
        // Orders these ordinary reads before the copy engine's next writes.
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        ring.advance();
        ring.release_previous();
      }
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  int warp_;
};

template <class T, int kTileM, int kTileN>
void launch_gemm(const Context& context, const GemmArguments& arguments) {
  using Job = DenseJob<T, kTileM, kTileN>;
  const Tiling& tiling = arguments.scheduler.tiling();
  launch_blocks<Job>(context, tiling.clusters, arguments.scheduler.cluster_size(), tiling.stages,
                     arguments);
}

template <class T>
void gemm_in(const Context& context, const GemmParams& params) {
  const auto& [a, b, epilogue, partials, dtype, size, tiling, overlap] = params;
  require(tiling.splits <= SplitSums::kMaxParts + 1, "a sum in at most 33 parts");
  const Scheduler scheduler(size, tiling, kSquareSide, overlap);
  const int slabs = (tiling.splits - 1) * scheduler.part_stride() * (tiling.tile_m / kWarpRows);
  const GemmArguments arguments{
      {a, size.batch, size.m, size.k, tiling.tile_m, tiling.cluster_n},
      {b, size.batch, size.n, size.k, tiling.tile_n, tiling.cluster_m},
      epilogue.residual.data
          ? TileSource(epilogue.residual, size.batch, size.m, size.n, tiling.tile_m, 1)
          : TileSource(),
      scheduler,
      size,
      epilogue,
      {partials, slabs, kWarpRows * tiling.tile_n}};
  if (tiling.tile_m == 64) {
    dispatch_value<64, 96, 128, 192, 256>(
        tiling.tile_n, [&]<int kTileN>() { launch_gemm<T, 64, kTileN>(context, arguments); });
  } else {
    dispatch_value<64, 96, 128, 160, 176, 192, 208, 224, 256>(
        tiling.tile_n, [&]<int kTileN>() { launch_gemm<T, 128, kTileN>(context, arguments); });
  }
}

}  // namespace hpc::sm90
