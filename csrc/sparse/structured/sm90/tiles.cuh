// The persistent kernel for large products. Each of two warpgroups multiplies kSlabs slabs of
// the weight by the tile's tokens, while it stores the tile before. Two more warps load.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "sparse/structured/sm90/group_store.cuh"
#include "tile/sm90/patch_walk.cuh"

namespace hpc::sparse24 {

struct TilesArguments {
  Stages stages;
  Destination destination;
  Scheduler scheduler;
  Product product;
  int store_period;
};

// The stages follow, and then the buffers.
struct alignas(1024) TilesShared {
  sm90::PipelineBarriers ring;
};

constexpr int kGroups = 2;

template <class Sum, int kSlabs, int kTokens>
__global__ void __launch_bounds__((kGroups + 1) * kGroupThreads, 1)
    tiles_kernel(const __grid_constant__ TilesArguments arguments) {
  extern __shared__ __align__(1024) char tiles_shared[];
  // A shuffled value is known to be the same in the whole warp.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int producer = warp - kGroups * kGroupWarps;
  const Stages& stages = arguments.stages;
  const Product& product = arguments.product;
  char* start = tiles_shared + sizeof(TilesShared);
  sm90::PatchWalk walk(arguments.scheduler);
  Pipeline ring(reinterpret_cast<TilesShared*>(tiles_shared)->ring, walk.stages(),
                walk.cluster_size());
  if (producer == 1) stages.x.prefetch_map();
  ring.initialize(warp, kArrivals, kGroups * kGroupWarps);
  const auto for_each_tile = [&](auto body) {
    Work work;
#pragma unroll 1
    for (bool found = walk.first(work); found; found = walk.next(work)) {
      body(Span{work.batch, work.row, work.column, kGroups * kSlabs, 0, work.steps});
    }
  };

  if (producer >= 0) {
    cutlass::arch::warpgroup_reg_dealloc<40>();
    if (producer == 0 && cute::elect_one_sync()) {
      const sm90::Share share = walk.a_share();
      constexpr auto kHint = sm90::CacheHint::EVICT_NORMAL;
      for_each_tile([&](const Span& span) {
        if (__popc(share.receivers) > 1) {
          fill_weight<true>(ring, stages, start, product, span, share, kHint);
        } else {
          fill_weight<false>(ring, stages, start, product, span, share, kHint);
        }
      });
      ring.retire();
    } else if (producer == 1 && cute::elect_one_sync()) {
      const sm90::Share share = walk.b_share();
      for_each_tile([&](const Span& span) { fill_x(ring, stages, start, span, share); });
    }
  } else {
    cutlass::arch::warpgroup_reg_alloc<232>();
    const int slab = warp / kGroupWarps * kSlabs;
    using Store = GroupStore<kSlabs, kTokens>;
    Store store(product, arguments.destination, start + walk.stages() * stages.bytes, warp);
    typename Store::Held held = {};
    for_each_tile([&](const Span& span) {
      // Left undefined, the last tile's sums would keep their registers while it is stored.
      Sum sums[kSlabs][kTokens / 2] = {};
      const Corner corner{span.batch, span.token, span.row + slab * kSlabRows};
      store.prefetch(corner);
      // The warpgroups store in different steps, so that one keeps the tensor cores busy.
      const int period = arguments.store_period, turn = slab ? period / 4 * 2 : 0;
      sum_steps(product.type, sums, ring, stages, start, slab, span.steps, [&](int step) {
        if (store.is_holding() && (step & period - 1) == turn) store.drain(held);
      });
      store.flush(held);
      // What a tile shares with its neighbour is stored twice, with the same bits.
      store.take(sums, held, corner);
    });
    store.flush(held);
    store.close();
  }
}

template <class Sum>
void tiles_product(const Context& context, const TilesParams& params) {
  const auto& [product, tiling, buffers, store_period] = params;
  const auto [batch, m, n, k] = product.size;
  const int rows = product.slabs() * kSlabRows;
  require(tiling.stages >= 2 && tiling.stages <= sm90::kMaxStages, "from 2 to 12 stages");
  require(tiling.tile_m <= rows, "a tile within the weight");
  const TilesArguments arguments{{product, tiling.tile_m, tiling.tile_n, tiling.cluster_m},
                                 {product, buffers},
                                 {{batch, rows, m, k}, tiling, kStepWords},
                                 product,
                                 store_period};
  const int cluster = arguments.scheduler.cluster_size();
  const auto launch_if_chosen = [&]<int kSlabs, int kTokens>() {
    if (tiling.tile_m != kGroups * kSlabs * kSlabRows || tiling.tile_n != kTokens) return false;
    const int shared_bytes = sizeof(TilesShared) + tiling.stages * arguments.stages.bytes +
                             kGroups * params.buffers * kBufferBytes;
    launch<tiles_kernel<Sum, kSlabs, kTokens>>(
        context, {tiling.clusters * cluster, (kGroups + 1) * kGroupThreads, shared_bytes, cluster},
        arguments);
    return true;
  };
  require(launch_if_chosen.template operator()<1, 256>() ||
              launch_if_chosen.template operator()<2, 128>() ||
              launch_if_chosen.template operator()<1, 192>(),
          "a tile that was compiled");
}

}  // namespace hpc::sparse24
