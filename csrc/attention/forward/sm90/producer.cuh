// Three warps load the queries, the keys and the values. Each works out the tiles by itself.
#pragma once

#include "attention/forward/sm90/block.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct Producer {
  const ForwardArguments& arguments;
  typename Shape::Shared& shared;

  static __device__ __forceinline__ bool leads() { return threadIdx.x % kWarpSize == 0; }

  __device__ __forceinline__ bool deal(int round, QueryTile& tile) const {
    const int rank = cute::block_rank_in_cluster();
    Tile dealt;
    if (!arguments.schedule.deal(blockIdx.x / arguments.cluster, round, dealt)) return false;
    tile = {dealt.sequence, dealt.lane * arguments.cluster + rank, dealt.first};
    return true;
  }

  // For one thread.
  __device__ __forceinline__ void load_queries(Pipeline& ring) const {
#pragma unroll 1
    for (int round = 0;; ++round, ring.advance()) {
      QueryTile tile{};
      const bool exists = deal(round, tile);
      const Sequence& sequence = tile.sequence;
      const MapPlace place = arguments.q.place(sequence.batch, tile.head, sequence.query_start,
                                               sequence.queries, tile.first);
      if (!Shape::kHoldsQueries && Shape::kQueryStages == 1 && exists && round > 0) {
#pragma unroll
        for (int slab = 0; slab < Shape::kSlabs; ++slab) {
          arguments.q.prefetch(slab * kSlabColumns, place);
        }
      }
      ring.await_empty();
      shared.tiles[round % Shape::kTileSlots] = tile;
      uint64_t* full = ring.acquire(exists ? Shape::kQueryBytes : 0);
      if (!exists) return;
#pragma unroll
      for (int slab = 0; slab < Shape::kSlabs; ++slab) {
        arguments.q.load(shared.queries[ring.stage()] + slab * Shape::kRows * kBoxBytes, full,
                         slab * kSlabColumns, place);
      }
    }
  }

  // For a whole warp. The blocks of a cluster each load a slice of the rows for all.
  __device__ __forceinline__ void load_keys(const HeadsMap& source, char* stages,
                                            Pipeline& ring) const {
    const AttentionCall& call = arguments.call;
    const int slice = cute::block_rank_in_cluster() * (Shape::kKeys / arguments.cluster);
    const uint16_t receivers = arguments.cluster > 1 ? (1 << arguments.cluster) - 1 : 0;
    QueryTile tile;
#pragma unroll 1
    for (int round = 0; deal(round, tile); ++round) {
      const Sequence& sequence = tile.sequence;
      const int head = unsigned(tile.head) / unsigned(call.size.heads / call.size.kv_heads);
      const MapPlace origin =
          source.place(sequence.batch, head, sequence.key_start, sequence.keys, slice);
      auto walk = Shape::walk(call.scoring, tile);
#pragma unroll 1
      do {
        if (leads()) {
          uint64_t* full = ring.acquire(Shape::kKeyBytes);
          char* stage = stages + ring.stage() * Shape::kKeyBytes + slice * kBoxBytes;
#pragma unroll
          for (int slab = 0; slab < Shape::kSlabs; ++slab) {
            source.load(stage + slab * Shape::kKeys * kBoxBytes, full, slab * kSlabColumns,
                        {origin.row + walk.position(), origin.head, origin.batch}, receivers);
          }
        }
        __syncwarp();
        ring.advance();
      } while (walk.advance(Shape::states(call.scoring, tile)));
    }
    ring.retire();
  }
};

}  // namespace hpc::attention::sm90
