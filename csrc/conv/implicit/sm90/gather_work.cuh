// How the forward pass and the input gradient are cut into tiles, and a tile's sum into steps.
#pragma once

#include <algorithm>

#include "conv/implicit/sm90/arithmetic.cuh"
#include "conv/implicit/sm90/pixel_source.cuh"
#include "core/launch.cuh"

namespace hpc::sm90::conv {

// A `TapAxis`, for the device.
struct Taps {
  Extent out;
  int tap_step;
  int phase_count;
  Phase phases[kMaxPhases];
  // An offset of one moves either the load, or the place in the loaded tile.
  int offset_step, load_shift, line_shift;

  Taps(const TapAxis& axis, bool reused, int line_distance)
      : out(axis.out),
        tap_step(axis.tap_step),
        phase_count(axis.phases.size()),
        offset_step(axis.offset_step),
        load_shift(!reused),
        line_shift(reused * line_distance) {
    require(phase_count <= kMaxPhases, "at most 8 phases");
    std::ranges::copy(axis.phases, phases);
  }
};

// One tap, for a line's worth of channels.
struct Step {
  int chunk, row, column;
};

struct GatherWork {
  int group, channel, position;  // The tile's first.
  int row_phase, column_phase;
  int rows, columns;  // Of the phase's taps.
  int load_steps;     // That read one load of pixels.
  int part, slot;     // Which part of the sum this is, and of which.
  Step first;
  int steps;

  __device__ __forceinline__ void advance(Step& step) const {
    const bool ends_row = ++step.column == columns;
    step.column = ends_row ? 0 : step.column;
    const bool ends_chunk = (step.row += ends_row) == rows;
    step.row = ends_chunk ? 0 : step.row;
    step.chunk += ends_chunk;
  }
};

struct GatherSchedule {
  static constexpr int kRunSteps = 8;  // At least, of a run of parts.

  GatherTiling tiling;
  Taps rows, columns;
  int chunks, last_slices;
  int phases, slots, units;
  cutlass::FastDivmod tiles, channel_tiles, group_tiles, column_phases;

  GatherSchedule(const GatherPlan& plan, int element_bytes, int positions)
      : tiling(plan.tiling),
        rows(plan.rows, tiling.reuse == Reuse::kAll, plan.walk.columns.positions),
        columns(plan.columns, tiling.reuse != Reuse::kNone, 1) {
    const int slices = ceil_div(plan.channels.per_group * element_bytes, kSliceBytes);
    chunks = ceil_div(slices, kSlices);
    last_slices = slices - (chunks - 1) * kSlices;
    group_tiles = ceil_div(plan.out_channels.size, tiling.channel_teams * kSquareSide);
    channel_tiles = group_tiles.divisor * plan.filters.groups.size;
    tiles = channel_tiles.divisor * ceil_div(positions, tile_pixels());
    column_phases = columns.phase_count;
    phases = rows.phase_count * columns.phase_count;
    slots = tiles.divisor * (tiling.spreads_phases ? phases : 1);
    units = slots * tiling.splits;
    require(tiling.splits == 1 || (units == tiling.blocks && slots == tiles.divisor * phases),
            "a block for each part of a split sum");
  }

  __host__ __device__ int tile_pixels() const { return tiling.pixel_teams * tiling.pixels; }

  // A sum's first part goes to the last blocks, so the others are running when it waits for them.
  template <class Body>
  __device__ __forceinline__ void for_each_work(Body body) const {
    await_prior_kernels();
#pragma unroll 1
    for (int unit = blockIdx.x; unit < units; unit += tiling.blocks) {
      GatherWork work;
      int tile, channel_tile;
      work.part = tiling.splits > 1 ? tiling.splits - 1 - unit / slots : 0;
      work.slot = unit - (tiling.splits - 1 - work.part) * slots;
      int phase = tiles.divmod(tile, work.slot);
      const int end_phase = tiling.spreads_phases ? phase + 1 : phases;
      const int pixel_tile = channel_tiles.divmod(channel_tile, tile);
      work.position = pixel_tile * tile_pixels();
      work.group = group_tiles.divmod(work.channel, channel_tile);
      work.channel *= tiling.channel_teams * kSquareSide;
#pragma unroll 1
      for (; phase < end_phase; ++phase) {
        enter(phase, work);
        body(work);
      }
    }
  }

  // Calls body(first step, steps) for each run of the sum that shares an addition to the total.
  // The body leaves the step after the run.
  template <Method kMethod, class Body>
  __device__ __forceinline__ void for_each_run(const GatherWork& work, Body body) const {
    Step step = work.first;
    if constexpr (kMethod == Method::kParts) {
      int length = work.load_steps;
      while (length < min(kRunSteps, work.steps)) length += work.load_steps;
#pragma unroll 1
      for (int left = work.steps; left > 0; left -= length) body(step, min(left, length));
    } else {
      body(step, work.steps);
    }
  }

 private:
  __device__ __forceinline__ void enter(int phase, GatherWork& work) const {
    work.row_phase = column_phases.divmod(work.column_phase, phase);
    work.rows = rows.phases[work.row_phase].taps;
    work.columns = columns.phases[work.column_phase].taps;
    work.load_steps = (rows.load_shift ? 1 : work.rows) * (columns.load_shift ? 1 : work.columns);
    work.first = {};
    work.steps = chunks * work.rows * work.columns;
    if (tiling.splits == 1 || work.steps == 0) return;
    const unsigned loads = unsigned(work.steps) / work.load_steps;
    const unsigned first = loads * work.part / tiling.splits * work.load_steps;
    work.steps = loads * (work.part + 1) / tiling.splits * work.load_steps - first;
    const unsigned line = first / work.columns;
    work.first = {int(line / work.rows), int(line % work.rows), int(first % work.columns)};
  }
};

}  // namespace hpc::sm90::conv
