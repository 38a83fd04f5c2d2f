// Two warps fill a key block: one with its keys and values, one with the queries. Only the latter
// walks the queries, and it tells the consumers of each step.
#pragma once

#include "attention/backward/sm90/key_block.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
struct KeyProducer {
  static constexpr int kRows = Shape::kRows;

  const KeyArguments& arguments;
  typename Shape::Shared& shared;
  const AttentionCall& call = arguments.call.forward;
  unsigned steps = 0;

  // For one thread.
  __device__ __forceinline__ void load_held(Pipeline& ring) const {
#pragma unroll 1
    for (int round = 0;; ++round, ring.advance()) {
      KeyTile tile{};
      const bool exists = arguments.schedule.deal(blockIdx.x, round, tile);
      const Sequence& sequence = tile.sequence;
      const int head = unsigned(tile.lane) / unsigned(arguments.head_parts * arguments.row_parts);
      shared.tiles[round % Shape::kTileSlots] = tile;
      feed<2, Shape::kSlabs, Shape::kKeys>(
          ring, shared.held[ring.stage()][0], arguments.held, exists,
          Shape::kKeyStages == 1 && round > 0, [&](const HeadsMap& source) {
            return source.place(sequence.batch, head, sequence.key_start, sequence.keys,
                                tile.first);
          });
      if (!exists) return;
    }
  }

  // For a whole warp.
  __device__ __forceinline__ void load_streamed(Pipeline& ring) {
    const KeyTile& tile = shared.walked;
#pragma unroll 1
    for (int round = 0;; ++round) {
      KeyTile dealt;
      if (!uniform(arguments.schedule.deal(blockIdx.x, round, dealt))) return;
      if (leads_warp()) shared.walked = dealt;
      __syncwarp();
      const Sequence& sequence = tile.sequence;
      const int last_key = min(tile.first + Shape::kKeys, sequence.keys) - 1;
      const unsigned parts = arguments.row_parts;
      const Range rows = part_of(sequence.queries_seeing(call.scoring.band, tile.first, last_key),
                                 tile.lane % parts);
      const int heads =
          unsigned(call.size.heads) / unsigned(call.size.kv_heads * arguments.head_parts);
      const int first_head = tile.lane / parts * heads;
      if constexpr (Shape::kGeneral) {
#pragma unroll 1
        for (int head = first_head; head < first_head + heads && rows.begin < rows.end; ++head) {
          const auto state = [&](Range seeing) {
            return state_of(call.scoring.mask, sequence.batch, head, seeing,
                            {tile.first, last_key + 1});
          };
          TileWalk<kRows, true> walk(rows, state);
          do load_step(ring, tile, head, walk.position(), walk.is_altered());
          while (walk.advance(state));
        }
      } else {
        // A causal tile follows one that makes up its cost. Walking the first one downward and the
        // second one upward keeps a head's blocks on the same rows, which L2 then serves.
        const int count = ceil_div(rows.end - rows.begin, kRows);
#pragma unroll 1
        for (int i = 0; i < count; ++i) {
          const int row = rows.begin + (round % 2 ? i : count - 1 - i) * kRows;
#pragma unroll 1
          for (int head = first_head; head < first_head + heads; ++head)
            load_step(ring, tile, head, row, false);
        }
      }
      ring.await_empty();
      __syncwarp();
      if (leads_warp()) ring.acquire(0);
      publish(ring, {-1});
      ring.advance();
    }
  }

  // It starts on a whole step.
  __device__ __forceinline__ Range part_of(Range rows, int part) const {
    if (rows.end <= rows.begin) return {0, 0};
    const int first = rows.begin - rows.begin % kRows;
    const int length = kRows * ceil_div<unsigned>(rows.end - first, kRows * arguments.row_parts);
    return {first + part * length, min(first + (part + 1) * length, rows.end)};
  }

  __device__ __forceinline__ void publish(Pipeline& ring, KeyStep step) {
    __syncwarp();
    if (leads_warp()) {
      shared.steps[steps % Shape::kStepSlots] = step;
      cutlass::arch::ClusterBarrier::arrive(ring.full_barrier());
    }
    ++steps;
  }

  __device__ __forceinline__ void load_step(Pipeline& ring, const KeyTile& tile, int head, int row,
                                            bool is_altered) {
    const Sequence& sequence = tile.sequence;
    const int lane = threadIdx.x % kWarpSize, stage = ring.stage();
    ring.await_empty();
    // The copies go first, since the statistics keep the warp waiting. The stage is full after
    // both.
    if (leads_warp()) {
      feed<2, Shape::kSlabs, kRows>(
          ring, shared.streamed(stage), arguments.streamed, true, false,
          [&](const HeadsMap& source) {
            return source.place(sequence.batch, head, sequence.query_start, sequence.queries, row);
          });
    }
    __syncwarp();
    const int64_t first = sequence.statistic(call.size, head, row + lane);
    RowStatistics own[kRows / kWarpSize];
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize) {
      own[i / kWarpSize] = RowStatistics::load(call, arguments.call.deltas, first + i,
                                               row + lane + i < sequence.queries, Shape::kGeneral);
    }
#pragma unroll
    for (int i = 0; i < kRows; i += kWarpSize) {
      shared.offsets[stage][i + lane] = own[i / kWarpSize].offset;
      shared.deltas[stage][i + lane] = own[i / kWarpSize].delta;
      if (Shape::kGeneral) shared.peaks[stage][i + lane] = own[i / kWarpSize].peak;
    }
    const Range clear =
        sequence.keys_seen(call.scoring.band, min(row + kRows, sequence.queries) - 1, row);
    const bool crosses_band = tile.first < clear.begin || tile.first + Shape::kKeys > clear.end;
    publish(ring, {head, row, crosses_band, is_altered});
    ring.advance();
  }
};

}  // namespace hpc::attention::sm90
