// Four warps fill a key block: with its keys and values, the queries, their rows' statistics and
// the mask. The second walks the queries, and tells the others and the consumers of each step.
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
      shared.tile(ring) = tile;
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
      if (leads_warp()) {
        KeyTile dealt{};
        arguments.schedule.deal(blockIdx.x, round, dealt);
        shared.walked = dealt;
      }
      __syncwarp();
      const Sequence& sequence = tile.sequence;
      if (uniform(sequence.keys) == 0) break;
      const int last_key = min(tile.first + Shape::kKeys, sequence.keys) - 1;
      const unsigned parts = arguments.row_parts;
      const Range rows = part_of(sequence.queries_seeing(call.scoring.band, tile.first, last_key),
                                 tile.lane % parts);
      const int heads =
          unsigned(call.size.heads) / unsigned(call.size.kv_heads * arguments.head_parts);
      const int first_head = tile.lane / parts * heads;
      if (leads_warp())
        shared.walked_rows = rows, shared.walked_heads = {first_head, first_head + heads};
      __syncwarp();
      if (!Shape::kGeneral || !call.scoring.mask.states.data) {
        load_all_steps(ring, round % 2);
      } else if (rows.begin < rows.end) {
        load_visible_steps(ring);
      }
      load_step(ring, tile, KeyStep::kEndOfTile);
    }
    load_step(ring, tile, KeyStep::kEndOfBlock);
  }

  // A causal tile follows one that makes up its cost. Walking the first one downward and the second
  // one upward keeps a head's blocks on the same rows, which L2 then serves.
  __device__ __forceinline__ void load_all_steps(Pipeline& ring, bool upward) {
    const Range &rows = shared.walked_rows, &heads = shared.walked_heads;
    const int count = ceil_div(rows.end - rows.begin, kRows);
#pragma unroll 1
    for (int i = 0; i < count; ++i) {
      const int row = rows.begin + (upward ? i : count - 1 - i) * kRows;
#pragma unroll 1
      for (int head = heads.begin; head < heads.end; ++head)
        load_step(ring, shared.walked, head, row, Shape::kGeneral && call.scoring.mask.exists());
    }
  }

  __device__ __forceinline__ void load_visible_steps(Pipeline& ring) {
    const KeyTile& tile = shared.walked;
#pragma unroll 1
    for (int head = shared.walked_heads.begin; head < shared.walked_heads.end; ++head) {
      const auto state = [&](Range rows) {
        return state_of(call.scoring.mask, tile.sequence.batch, head, rows,
                        {tile.first, min(tile.first + Shape::kKeys, tile.sequence.keys)});
      };
      TileWalk<kRows, true> walk(shared.walked_rows, state);
      do load_step(ring, tile, head, walk.position(), walk.is_altered());
      while (walk.advance(state));
    }
  }

  // For a whole warp.
  __device__ __forceinline__ void load_statistics(Pipeline& ring) {
    const Sequence& sequence = shared.walked.sequence;
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (;; ++steps, ring.advance()) {
      meet();
      KeyStep& step = shared.steps[steps % Shape::kStepSlots];
      const int head = uniform(step.head), row = step.row;
      if (head == KeyStep::kEndOfBlock) return;
      if (head != KeyStep::kEndOfTile) {
        const int64_t first = sequence.statistic(call.size, head, row + lane);
        const int rows_left = sequence.queries - row - lane;
        RowStatistics own[kRows / kWarpSize];
#pragma unroll
        for (int i = 0; i < kRows; i += kWarpSize) {
          own[i / kWarpSize] = RowStatistics::load(call, arguments.call.deltas, first + i,
                                                   i < rows_left, Shape::kGeneral);
        }
#pragma unroll
        for (int i = 0; i < kRows; i += kWarpSize) {
          shared.offsets[ring.stage()][i + lane] = own[i / kWarpSize].offset;
          shared.deltas[ring.stage()][i + lane] = own[i / kWarpSize].delta;
          if (Shape::kGeneral) shared.peaks[ring.stage()][i + lane] = own[i / kWarpSize].peak;
        }
        const int last_row = min(row + kRows, sequence.queries) - 1, key = shared.walked.first;
        const Range clear = sequence.keys_seen(call.scoring.band, last_row, row);
        if (lane == 0) step.crosses_band = key < clear.begin || key + Shape::kKeys > clear.end;
      }
      __syncwarp();
      if (leads_warp()) cutlass::arch::ClusterBarrier::arrive(ring.full_barrier());
    }
  }

  // For a whole warp.
  __device__ __forceinline__ void load_mask(Pipeline& ring) {
#pragma unroll 1
    for (;; ++steps) {
      meet();
      const KeyStep& step = shared.steps[steps % Shape::kStepSlots];
      const int head = uniform(step.head);
      if (head == KeyStep::kEndOfBlock) return;
      if (!uniform(step.is_masked)) continue;
      arguments.mask.template feed<Shape::kKeys, Shape::kMaskBytes>(
          ring, shared.mask(), shared.walked.sequence.batch, {head, step.row, shared.walked.first});
    }
  }

  // It starts on a whole step.
  __device__ __forceinline__ Range part_of(Range rows, int part) const {
    if (rows.end <= rows.begin) return {0, 0};
    const int first = rows.begin - rows.begin % kRows;
    const int length = kRows * ceil_div<unsigned>(rows.end - first, kRows * arguments.row_parts);
    return {first + part * length, min(first + (part + 1) * length, rows.end)};
  }

  // Of all but the first warp, once a step's stage is free and its description written.
  static __device__ __forceinline__ void meet() {
    asm volatile("bar.sync 3, %0;" ::"n"(Shape::kGeneral ? 96 : 64) : "memory");
  }

  __device__ __forceinline__ void load_step(Pipeline& ring, const KeyTile& tile, int head,
                                            int row = 0, bool is_masked = false) {
    const Sequence& sequence = tile.sequence;
    if (leads_warp()) {
      feed<2, Shape::kSlabs, kRows>(
          ring, shared.streamed(ring.stage()), arguments.streamed, head >= 0, false,
          [&](const HeadsMap& source) {
            return source.place(sequence.batch, head, sequence.query_start, sequence.queries, row);
          });
      shared.steps[steps % Shape::kStepSlots] = {head, row, false, is_masked};
    }
    __syncwarp();
    meet();
    ++steps;
    ring.advance();
  }
};

}  // namespace hpc::attention::sm90
