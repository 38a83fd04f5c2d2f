// The persistent kernel for large products. One or two warpgroups multiply 64 rows of x each, and
// the four warps of another load x, the weight, a tile's terms and each step's scales.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "quant/eight/sm90/main_loops.cuh"
#include "quant/eight/sm90/products.h"
#include "quant/eight/sm90/scale_table.cuh"
#include "quant/eight/sm90/warp_store.cuh"
#include "tile/sm90/patch_walk.cuh"

namespace hpc::quant::eight {

constexpr bool takes_step_scales(Summing summing, int tile_n) {
  return summing == Summing::kPromoted && tile_n % kStripColumns == 0;
}

struct TilesArguments {
  ByteSource x, weight;
  Destination destination;
  Scheduler scheduler;
  Product product;
  StepScales scales;
  ScaleTable table;
  // From the first stage. The extras are the steps' scales, or the terms of zero points.
  int a_bytes, stage_bytes, buffers_offset, extras_offset;
};

// The stages, the buffers and the extras follow. hpc_ops/quant/routes/eight/tiles.py knows the
// sizes.
template <int kTileN>
struct alignas(1024) TilesShared {
  Terms<kMostRows, kTileN> terms;
  sm90::PipelineBarriers ring, terms_ring;
};

template <Summing kSumming, int kTileN>
class TilesBlock : sm90::PatchWalk {
  using Zeros = ZeroTerms<kMostRows, kTileN>;
  using Sum = std::conditional_t<kSumming == Summing::kInteger, uint32_t, float>;

 public:
  using Shared = TilesShared<kTileN>;

  __device__ __forceinline__ TilesBlock(const TilesArguments& arguments, Shared& shared)
      : PatchWalk(arguments.scheduler),
        arguments_(arguments),
        product_(arguments.product),
        shared_(shared),
        start_(reinterpret_cast<char*>(&shared + 1)),
        stages_{start_, arguments.a_bytes, arguments.stage_bytes},
        scale_ring_(start_ + arguments.extras_offset, stages()),
        ring_(shared.ring, stages(), cluster_size()),
        terms_ring_(shared.terms_ring, 1, 1, cute::block_rank_in_cluster()) {}

  __device__ __forceinline__ void run(int warp) {
    const int consumer_warps = blockDim.x / kWarpSize - kGroupWarps;
    const int producer = warp - consumer_warps;
    if (producer == 0) arguments_.x.prefetch_map();
    if (producer == 1) arguments_.weight.prefetch_map();
    if (producer == 2 && arguments_.destination.is_copied) {
      cute::prefetch_tma_descriptor(&arguments_.destination.map);
    }
    terms_ring_.prepare(warp - 2, kWarpSize, consumer_warps);
    ring_.initialize(warp, full_arrivals(arguments_.scales, arguments_.table.quads ? 1 : kWarpSize),
                     consumer_warps);
    if (producer >= 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (producer == 0 && cute::elect_one_sync()) load_factor<true>();
      if (producer == 1 && cute::elect_one_sync()) load_factor<false>();
      if (producer == 2) load_terms();
      if (producer == 3) load_scales();
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      consume(warp);
    }
  }

 private:
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) {
    Work work;
#pragma unroll 1
    for (bool found = first(work); found; found = next(work)) body(work);
  }

  // Calls body<kScales>().
  template <class Body>
  __device__ __forceinline__ void with_step_scales(Body body) const {
    using enum StepScales;
    if constexpr (takes_step_scales(kSumming, kTileN)) {
      if (arguments_.scales == kStrips) return body.template operator()<kStrips>();
      if (arguments_.scales == kColumns) return body.template operator()<kColumns>();
    }
    body.template operator()<kNone>();
  }

  __device__ __forceinline__ Zeros& zeros() const {
    return *reinterpret_cast<Zeros*>(start_ + arguments_.extras_offset);
  }

  template <bool kIsX>
  __device__ __forceinline__ void load_factor() {
    const ByteSource& source = kIsX ? arguments_.x : arguments_.weight;
    const sm90::Share share = kIsX ? a_share() : b_share();
    for_each_tile([&](const Work& work) {
      source.stream<kMostRows>(0, kIsX ? work.row : work.column, share, [&](auto load) {
        fill_tiles(ring_, stages_, kIsX, source.tile_bytes(), 0, work.steps, load);
      });
    });
    ring_.retire();
  }

  __device__ __forceinline__ void load_terms() {
    for_each_tile([&](const Work& work) {
      terms_ring_.await_empty();
      shared_.terms.load(product_, work.row, work.column);
      if (kSumming == Summing::kInteger && product_.has_zero_points()) {
        zeros().load(product_, work.row, work.column);
      }
      cutlass::arch::ClusterBarrier::arrive(terms_ring_.full_barrier());
      terms_ring_.advance();
    });
  }

  __device__ __forceinline__ void load_scales() {
    with_step_scales([&]<StepScales kScales>() {
      if constexpr (kScales != StepScales::kNone) {
        if (kScales == StepScales::kColumns && arguments_.table.quads) {
          if (!cute::elect_one_sync()) return;
          return for_each_tile([&](const Work& work) {
            arguments_.table.fill<kTileN>(ring_, scale_ring_, work.row, work.column, work.steps);
          });
        }
        for_each_tile([&](const Work& work) {
          fill_scales<kScales, kTileN>(ring_, scale_ring_, product_.x, work.row, product_.weight,
                                       work.column, 0, work.steps);
        });
        await_scales();
      }
    });
  }

  __device__ __forceinline__ void sum(Sum (&sums)[kTileN / 2], int warp, int steps) {
    const Nothing nothing;
    if constexpr (kSumming == Summing::kInteger) {
      sum_plainly<int8_t, int8_t>(sums, ring_, stages_, warp, steps, nothing);
    } else {
      with_fp8_types(product_.x, product_.weight, [&]<class A, class B>() {
        if constexpr (kSumming == Summing::kFast) {
          sum_plainly<A, B>(sums, ring_, stages_, warp, steps, nothing);
        } else {
          with_step_scales([&]<StepScales kScales>() {
            sum_promoted<A, B, kScales, 96>(sums, ring_, scale_ring_, stages_, warp, steps,
                                            nothing);
          });
        }
      });
    }
  }

  __device__ __forceinline__ void remove_zero_points(uint32_t (&sums)[kTileN / 2], int warp) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll
    for (int i = 0; i < kTileN / 2; ++i) {
      sums[i] -= zeros().excess(warp * kWarpRows + lane / 4 + i / 2 % 2 * 8,
                                i / 4 * 8 + lane % 4 * 2 + i % 2);
    }
  }

  __device__ __forceinline__ void consume(int warp) {
    WarpStore<kTileN> store(product_, arguments_.destination, shared_.terms,
                            start_ + arguments_.buffers_offset, warp);
    for_each_tile([&](const Work& work) {
      // Left undefined, the last tile's sums would keep their registers while it is stored.
      Sum sums[kTileN / 2] = {};
      sum(sums, warp, work.steps);
      terms_ring_.await_full();
      if constexpr (kSumming == Summing::kInteger) {
        if (product_.has_zero_points()) remove_zero_points(sums, warp);
      }
      // What a tile shares with its neighbour is stored twice, with the same bits.
      const int row = warp * kWarpRows;
      if (row + kWarpRows > work.skipped_rows && work.row + row < product_.m() &&
          work.skipped_columns < kTileN) {
        store.store(sums, {work.row + row, work.column});
      }
      __syncwarp();
      terms_ring_.advance();
      terms_ring_.release_previous();
    });
    store.close();
  }

  const TilesArguments& arguments_;
  const Product& product_;
  Shared& shared_;
  char* const start_;
  const Stages stages_;
  ScaleRing scale_ring_;
  Pipeline ring_, terms_ring_;
};

template <class Block>
__global__ void __launch_bounds__(3 * kGroupWarps * kWarpSize, 1)
    tiles_kernel(const __grid_constant__ TilesArguments arguments) {
  extern __shared__ __align__(1024) char tiles_shared[];
  // A shuffled value is known to be the same in the whole warp.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  Block(arguments, *reinterpret_cast<typename Block::Shared*>(tiles_shared)).run(warp);
}

inline StepScales step_scales(const Product& product) {
  if (!product.is_stepwise()) return StepScales::kNone;
  const bool strips_share = int64_t{1} << product.weight.layout.row_shift >= kStripColumns;
  return strips_share ? StepScales::kStrips : StepScales::kColumns;
}

template <Summing kSumming, int kTileN>
void launch_tiles(const Context& context, const TilesParams& params) {
  const auto& [product, scale_table, tiling, buffers, is_fast] = params;
  const int m = product.m(), n = product.n(), k = product.depth;
  const StepScales scales = step_scales(product);
  require(tiling.stages >= 2 && tiling.stages <= sm90::kMaxStages, "from 2 to 12 stages");
  require(takes_step_scales(kSumming, kTileN) || !product.is_stepwise(), "a tile for step scales");
  require(!scale_table || scales == StepScales::kColumns, "column scales for a table");
  // A tile that moves back from an edge must keep to whole packs, and to its scales' strips.
  const int grain = scales == StepScales::kStrips ? kStripColumns : 16;
  const Scheduler scheduler({1, m, ceil_div(n, grain) * grain, k}, tiling, kStepDepth);
  const int warps = tiling.tile_m / kWarpRows, stage_bytes = (tiling.tile_m + kTileN) * kBoxBytes;
  const int buffers_offset = tiling.stages * stage_bytes;
  const int extras_offset = buffers_offset + warps * buffers * kBufferBytes;

  const int extra_bytes = product.has_zero_points()
                              ? sizeof(ZeroTerms<kMostRows, kTileN>)
                              : ScaleRing::bytes(scales, kTileN, tiling.stages);
  const TilesArguments arguments{{product.x.matrices(), 1, m, k, tiling.tile_m, tiling.cluster_n},
                                 {product.weight.matrices(), 1, n, k, kTileN, tiling.cluster_m},
                                 {product, buffers},
                                 scheduler,
                                 product,
                                 scales,
                                 {scale_table, product},
                                 tiling.tile_m * kBoxBytes,
                                 stage_bytes,
                                 buffers_offset,
                                 extras_offset};
  const LaunchShape shape{
      tiling.clusters * scheduler.cluster_size(), (warps + kGroupWarps) * kWarpSize,
      int{sizeof(TilesShared<kTileN>)} + extras_offset + extra_bytes, scheduler.cluster_size()};
  if (scale_table) arguments.table.write(context, product);
  launch<tiles_kernel<TilesBlock<kSumming, kTileN>>>(context, shape, arguments);
}

}  // namespace hpc::quant::eight
