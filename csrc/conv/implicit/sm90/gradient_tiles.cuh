// How the weight's gradient is cut into tiles, and how their sums reach it.
#pragma once

#include <cutlass/fast_math.h>

#include "conv/implicit/sm90/arithmetic.cuh"

namespace hpc::sm90::conv {

struct Square {
  int row, column, channel;  // The tap, and the first input channel.
};

// A team's part of the gradient.
struct Strip {
  int group, out_channel, index;
};

// Says where in the gradient each sum belongs. A thread's sums are quads of four input channels:
// for each 16 of those, one in each of its two output channels.
struct GradientTiles {
  static constexpr int kSquareQuads = 8;

  void* out;
  CorrelationTiling tiling;
  KernelAxis rows, columns;
  Extent out_channels, in_channels;
  bool is_packed;
  bool is_interleaved;  // Whether a square's channels come from its two halves in turn, by fours.
  int load_squares;
  cutlass::FastDivmod chunks, row_loads, strip_tiles, channel_tiles, tiles;
  int loads, strip_loads;

  GradientTiles(void* gradient, const CorrelationPlan& plan)
      : out(gradient),
        tiling(plan.tiling),
        rows(plan.rows),
        columns(plan.columns),
        out_channels{plan.grad_channels.per_group, plan.out_channel_stride},
        in_channels{plan.input_channels.per_group, plan.in_channel_stride},
        is_packed(plan.is_packed),
        is_interleaved(plan.method == Method::kTf32),
        load_squares(tiling.reuses ? tiling.squares : 1),
        chunks(ceil_div(in_channels.size, kSquareSide)),
        row_loads(ceil_div(columns.taps.size, load_squares)),
        loads(rows.taps.size * row_loads.divisor * chunks.divisor),
        strip_loads(tiling.squares / load_squares) {
    strip_tiles = ceil_div(loads, strip_loads * tiling.strip_teams);
    channel_tiles = ceil_div(out_channels.size, kSquareSide * tiling.channel_teams);
    tiles = plan.groups * channel_tiles.divisor * strip_tiles.divisor;
  }

  __host__ __device__ int teams() const { return tiling.channel_teams * tiling.strip_teams; }

  __device__ __forceinline__ Strip strip(int tile, int channel_team, int strip_team) const {
    int strip_tile, channel_tile;
    const int group = channel_tiles.divmod(channel_tile, strip_tiles.divmod(strip_tile, tile));
    return {group, (channel_tile * tiling.channel_teams + channel_team) * kSquareSide,
            strip_tile * tiling.strip_teams + strip_team};
  }

  // Teams lie along one side of a tile only.
  __device__ __forceinline__ Strip strip(int tile, int team) const {
    return tiling.channel_teams > 1 ? strip(tile, team, 0) : strip(tile, 0, team);
  }

  // Its row is past the filter's if there is no such square.
  __device__ __forceinline__ Square square(const Strip& strip, int index) const {
    const int load = strip.index * strip_loads + (tiling.reuses ? 0 : index);
    int chunk, column;
    const int row = row_loads.divmod(column, chunks.divmod(chunk, load));
    return {row, column * load_squares + (tiling.reuses ? index : 0), chunk * kSquareSide};
  }

  __device__ __forceinline__ int channel_at(unsigned place) const {
    return is_interleaved ? place / 8 * 4 + place % 4 + place / 4 % 2 * (kSquareSide / 2) : place;
  }

  // `thread` counts in the team, and `quad` in the square.
  template <class T>
  __device__ __forceinline__ void store(const Strip& strip, const Square& square, int thread,
                                        int quad, const float4& sums) const {
    const int lane = thread % kWarpSize;
    const int out_channel =
        strip.out_channel + channel_at(thread / kWarpSize * 16 + quad % 2 * 8 + lane / 4);
    const int in_channel =
        square.channel + channel_at(quad / 2 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4);
    if (square.row >= rows.taps.size || square.column >= columns.taps.size ||
        out_channel >= out_channels.size || in_channel >= in_channels.size) {
      return;
    }
    T* target = static_cast<T*>(out) +
                (strip.group * out_channels.size + out_channel) * out_channels.stride +
                square.row * rows.taps.stride + square.column * columns.taps.stride +
                in_channel * in_channels.stride;
    const float values[] = {sums.x, sums.y, sums.z, sums.w};
    if (is_packed) return Pack<T, 4>::from([&](int i) { return values[i]; }).store(target);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (in_channel + i < in_channels.size) target[i * in_channels.stride] = T(values[i]);
    }
  }
};

// Adds up the splits' sums in a fixed order, and stores the gradient.
template <class T>
void add_shares(const Context& context, const GradientTiles& tiles, const float4* partials);

}  // namespace hpc::sm90::conv
