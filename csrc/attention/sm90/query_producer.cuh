// Four warps load the queries, keys, values and boxes. Each works out the tiles by itself.
#pragma once

#include "attention/sm90/query_block.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct QueryProducer {
  const QueryArguments<Shape>& arguments;
  typename Shape::Shared& shared;

  __device__ __forceinline__ bool deal(int round, QueryTile& tile) const {
    const int rank = cute::block_rank_in_cluster();
    Tile dealt;
    if (!arguments.schedule.deal(blockIdx.x / arguments.cluster, round, dealt)) return false;
    tile = {dealt.sequence, dealt.lane * arguments.cluster + rank, dealt.first};
    return true;
  }

  // For one thread.
  __device__ __forceinline__ void load_held(Pipeline& ring) const {
#pragma unroll 1
    for (int round = 0;; ++round, ring.advance()) {
      QueryTile tile{};
      const bool exists = deal(round, tile);
      shared.tiles[round % Shape::kTileSlots] = tile;
      const Sequence& sequence = tile.sequence;
      feed<Shape::kHeld, Shape::kSlabs, Shape::kRows>(
          ring, shared.held[ring.stage()][0], arguments.held, exists,
          Shape::kQueryStages == 1 && round > 0, [&](const HeadsMap& source) {
            return source.place(sequence.batch, tile.head, sequence.query_start, sequence.queries,
                                tile.first);
          });
      if (!exists) return;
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
        if (leads_warp()) {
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

  // For a whole warp.
  __device__ __forceinline__ void load_boxes(Pipeline& ring) const {
    const Scoring& scoring = arguments.call.scoring;
    QueryTile tile;
#pragma unroll 1
    for (int round = 0; deal(round, tile); ++round) {
      const Sequence& sequence = tile.sequence;
      if constexpr (Shape::kOpensTiles) {
        const HeadsMap& source = arguments.extra.opening;
#pragma unroll 1
        for (int slab = 0; slab < Shape::kSlabs; ++slab, ring.advance()) {
          if (leads_warp()) {
            source.load(shared.boxes() + ring.stage() * Shape::kRowBoxBytes,
                        ring.acquire(Shape::kRowBoxBytes), slab * kSlabColumns,
                        source.place(sequence.batch, tile.head, sequence.query_start,
                                     sequence.queries, tile.first));
          }
          __syncwarp();
        }
      }
      if (!Shape::kStagesMask || !scoring.mask.exists()) continue;
      auto walk = Shape::walk(scoring, tile);
#pragma unroll 1
      do {
        if (!walk.is_altered()) continue;
        arguments.mask.template feed<Shape::kKeys, Shape::kRowBoxBytes>(
            ring, shared.boxes(), sequence.batch, {tile.head, tile.first, walk.position()});
      } while (walk.advance(Shape::states(scoring, tile)));
    }
  }
};

}  // namespace hpc::attention::sm90
