// The weight's gradient: for each tap, a product that is summed over all pixels.
//
// A block keeps one tile's sums for its share of the pixels, and a second kernel adds the shares in
// a fixed order. Where a strip's squares are neighbouring taps, they are the same lines of shared
// memory, each starting further on. The walks then take in the padding, where the gradient is zero.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "conv/implicit/sm90/arithmetic.cuh"
#include "conv/implicit/sm90/pixel_source.cuh"
#include "core/launch.cuh"
#include "tile/sm90/cluster_sum.cuh"
#include "tile/sm90/pipeline.cuh"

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

  // `thread` counts in the team, and `quad` in the square.
  template <class T>
  __device__ __forceinline__ void store(const Strip& strip, const Square& square, int thread,
                                        int quad, const float4& sums) const {
    const int lane = thread % kWarpSize;
    const int out_channel = strip.out_channel + thread / kWarpSize * 16 + quad % 2 * 8 + lane / 4;
    const int in_channel = square.channel + quad / 2 * 16 + lane % 2 * 8 + lane / 2 % 2 * 4;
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

struct CorrelationArguments {
  PixelSource input, grad;
  GradientTiles tiles;
  Channels input_channels, grad_channels;
  float4* partials;
  int parts, steps;
  int load_bytes, stage_bytes;
};

// The stages follow it. Each has the gradient's squares, and then the strips' loads.
struct alignas(1024) CorrelationShared {
  PipelineBarriers barriers;
};

template <Method kMethod, int kSquares>
class CorrelationBlock {
  static constexpr bool kHasParts = kMethod == Method::kParts;
  static constexpr int kTeams = kHasParts || kSquares == 4 ? 2 : 3;
  static constexpr int kQuads = kSquares * GradientTiles::kSquareQuads;
  using Sums = float[4 * kQuads];

 public:
  static constexpr int kThreads = (kTeams + 1) * kTeamThreads;

  __device__ CorrelationBlock(const CorrelationArguments& arguments, CorrelationShared& shared)
      : arguments_(arguments),
        tiles_(arguments.tiles),
        tiling_(tiles_.tiling),
        stages_(reinterpret_cast<char*>(&shared + 1)),
        ring_(shared.barriers, tiling_.stages, 1) {
    const int split = tiles_.tiles.divmod(tile_, blockIdx.x);
    const int share = arguments.steps / tiling_.splits, longer = arguments.steps % tiling_.splits;
    first_step_ = split * share + min(split, longer);
    end_step_ = first_step_ + share + (split < longer);
  }

  __device__ __forceinline__ void run(int warp) {
    const int producer = warp - kTeams * kTeamWarps;
    if (producer == 0) arguments_.grad.prefetch_map();
    if (producer == 1) arguments_.input.prefetch_map();
    ring_.initialize(warp, 1 + tiling_.strip_teams, tiles_.teams() * kTeamWarps);
    if (producer >= 0) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      if (producer == 0 && cute::elect_one_sync()) load_grad();
      if (producer > 0 && producer <= tiling_.strip_teams && cute::elect_one_sync()) {
        load_strip(producer - 1);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<kTeams == 2 ? 224 : 152>();
      if (warp < tiles_.teams() * kTeamWarps) consume(warp / kTeamWarps);
    }
  }

 private:
  __device__ __forceinline__ int strip_offset(int strip_team) const {
    return tiling_.channel_teams * kSquareBytes +
           strip_team * tiles_.strip_loads * arguments_.load_bytes;
  }

  // Calls load(stage, barrier, start, the gradient's part, the input's part) for each step.
  template <class Load>
  __device__ __forceinline__ void feed(const PixelSource& source, int bytes, Load load) {
    const int length = kHasParts ? kRunSteps : end_step_ - first_step_;
    await_prior_kernels();
#pragma unroll 1
    for (int first = first_step_; first < end_step_; first += length) {
      Terms::for_each(kHasParts ? arguments_.parts : 1, [&](int grad_part, int input_part) {
#pragma unroll 1
        for (int step = first; step < min(first + length, end_step_); ++step, ring_.advance()) {
          const Pixel start = source.in_images(step * kSquareSide);
          load(stages_ + ring_.stage() * arguments_.stage_bytes, ring_.acquire(bytes), start,
               grad_part, input_part);
        }
      });
    }
  }

  // What lies wholly outside the gradient is not loaded. It only reaches sums that are dropped.
  __device__ __forceinline__ void load_grad() {
    const Channels& channels = arguments_.grad_channels;
    const Strip strip = tiles_.strip(tile_, 0, 0);
    const int squares =
        min(tiling_.channel_teams, ceil_div(channels.per_group - strip.out_channel, kSquareSide));
    const int first = strip.group * channels.group_stride + strip.out_channel;
    feed(arguments_.grad, squares * kSquareBytes,
         [&](char* stage, uint64_t* full, const Pixel& start, int part, int) {
#pragma unroll 1
           for (int i = 0; i < squares; ++i) {
             arguments_.grad.load(stage + i * kSquareBytes, full,
                                  first + part * channels.part_stride + i * kSquareSide, start);
           }
         });
  }

  __device__ __forceinline__ void load_strip(int strip_team) {
    const Channels& channels = arguments_.input_channels;
    const Strip strip = tiles_.strip(tile_, 0, strip_team);
    const int loads = min(max(tiles_.loads - strip.index * tiles_.strip_loads, 0), tiles_.strip_loads);
    Square squares[kSquares];
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const Square square = tiles_.square(strip, i);
      squares[i] = {square.row * tiles_.rows.dilation, square.column * tiles_.columns.dilation,
                    strip.group * channels.group_stride + square.channel};
    }
    const int offset = strip_offset(strip_team);
    feed(arguments_.input, loads * tiling_.box_pixels * kBoxBytes,
         [&](char* stage, uint64_t* full, const Pixel& start, int, int part) {
#pragma unroll
           for (int i = 0; i < kSquares; ++i) {
             if (i >= loads) break;
             arguments_.input.load(stage + offset + i * kSquareBytes, full,
                                   squares[i].channel + part * channels.part_stride, start,
                                   squares[i].row, squares[i].column);
           }
         });
  }

  // Replaces the sums by those of the next steps, of which there must be one.
  __device__ __forceinline__ void multiply(TileAddress grad, TileAddress input, int steps,
                                           Sums& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      const TileAddress a = grad.offset(arguments_.stage_bytes, ring_.stage());
      const TileAddress b = input.offset(arguments_.stage_bytes, ring_.stage());
      ring_.await_full();
      multiply_line<kMethod, false, false, kSlices>(a, b, step > 0, sums);
      cute::warpgroup_wait<1>();
      ring_.release_previous(step > 0);
    }
    await_products(sums);
    ring_.release_previous();
  }

  __device__ __forceinline__ void consume(int team) {
    const int channel_team = tiling_.channel_teams > 1 ? team : 0;
    const TileAddress grad = TileAddress::of(stages_).offset(kSquareBytes, channel_team);
    TileAddress input = TileAddress::of(stages_).offset(strip_offset(team - channel_team));
    if (tiling_.reuses) {
      input.start_and_square_stride +=
          (tiles_.columns.dilation * kBoxBytes - kSquareBytes) / 16 * (1 << 16);
    }
    await_prior_kernels();
    Sums sums;
    if constexpr (kHasParts) {
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
      for (int left = end_step_ - first_step_; left > 0; left -= kRunSteps) {
#pragma unroll 1
        for (int size = arguments_.parts - 1; size >= 0; --size) {
          Sums terms;
          multiply(grad, input, min(left, kRunSteps) * (size + 1), terms);
          Terms::add(size, terms, sums);
        }
      }
    } else {
      multiply(grad, input, end_step_ - first_step_, sums);
    }
    store(team, sums);
  }

  // Neighbouring lanes trade pairs, so that a row's four lanes fill a sector.
  static __device__ __forceinline__ float4 quad_of(const Sums& sums, int quad) {
    const float* left = &sums[quad / 2 * 8 + quad % 2 * 2];
    const float* right = left + 4;
    const bool is_odd = threadIdx.x % 2;
    const float first = __shfl_xor_sync(kFullWarp, is_odd ? left[0] : right[0], 1);
    const float second = __shfl_xor_sync(kFullWarp, is_odd ? left[1] : right[1], 1);
    return is_odd ? float4{first, second, right[0], right[1]}
                  : float4{left[0], left[1], first, second};
  }

  __device__ __forceinline__ void store(int team, const Sums& sums) const {
    constexpr int kSquareQuads = GradientTiles::kSquareQuads;
    const int thread = threadIdx.x % kTeamThreads;
    if (tiling_.splits > 1) {
      float4* own = arguments_.partials +
                    (int64_t{blockIdx.x} * tiles_.teams() + team) * kQuads * kTeamThreads + thread;
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        __stcg(own + quad * kTeamThreads, quad_of(sums, quad));
      }
      return;
    }
    const Strip strip = tiles_.strip(tile_, team);
#pragma unroll
    for (int index = 0; index < kSquares; ++index) {
      const Square square = tiles_.square(strip, index);
#pragma unroll
      for (int quad = 0; quad < kSquareQuads; ++quad) {
        tiles_.store<Result<kMethod>>(strip, square, thread, quad,
                                      quad_of(sums, index * kSquareQuads + quad));
      }
    }
  }

  const CorrelationArguments& arguments_;
  const GradientTiles& tiles_;
  const CorrelationTiling& tiling_;
  char* const stages_;
  Pipeline ring_;
  int tile_, first_step_, end_step_;
};

template <Method kMethod, int kSquares>
__global__ void __launch_bounds__(CorrelationBlock<kMethod, kSquares>::kThreads, 1)
    correlate_kernel(const __grid_constant__ CorrelationArguments arguments) {
  extern __shared__ __align__(1024) char correlation_shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t base = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(correlation_shared), 0);
  auto& shared = *static_cast<CorrelationShared*>(__cvta_shared_to_generic(base));
  CorrelationBlock<kMethod, kSquares>(arguments, shared).run(warp);
}

constexpr int kShareThreads = 256;

// `ways` warps each add every `ways`-th share of the same quads.
template <class T>
__global__ void __launch_bounds__(kShareThreads)
    add_shares_kernel(const __grid_constant__ GradientTiles tiles, const float4* partials,
                      int64_t quads, int ways) {
  constexpr int kInFlight = 8;
  __shared__ float4 subtotals[kShareThreads];
  const int block_quads = kShareThreads / ways, way = threadIdx.x / block_quads;
  const int64_t index = int64_t{blockIdx.x} * block_quads + threadIdx.x % block_quads;
  const int splits = tiles.tiling.splits;
  const unsigned team_quad = index / kTeamThreads, square = team_quad / tiles.kSquareQuads;
  const unsigned team = square / tiles.tiling.squares;
  const Strip strip = tiles.strip(team / tiles.teams(), team % tiles.teams());
  const Square place = tiles.square(strip, square % tiles.tiling.squares);
  await_prior_kernels();
  float4 sum{};
#pragma unroll 1
  for (int first = way; first < splits; first += kInFlight * ways) {
    float4 shares[kInFlight] = {};
#pragma unroll
    for (int i = 0; i < kInFlight; ++i) {
      const int split = first + i * ways;
      if (split < splits) shares[i] = __ldcg(partials + split * quads + index);
    }
#pragma unroll
    for (const float4& share : shares) sum += share;
  }
  subtotals[threadIdx.x] = sum;
  __syncthreads();
  if (way) return;
  for (int other = 1; other < ways; ++other) sum += subtotals[other * block_quads + threadIdx.x];
  tiles.store<T>(strip, place, index % kTeamThreads, team_quad % tiles.kSquareQuads, sum);
}

template <Method kMethod>
void correlate_by(const Context& context, const CorrelationParams& params) {
  const CorrelationPlan& plan = params.plan;
  const CorrelationTiling& tiling = plan.tiling;
  const GradientTiles tiles(params.out, plan);
  const PixelSource grad(params.grad, plan.grad_walk, 2, kSquareSide);
  const int steps = ceil_div(grad.positions(), kSquareSide);
  require(tiling.stages >= 2 && tiling.stages <= kMaxStages, "from 2 to 12 stages");
  require(tiling.splits <= steps, "no empty share");
  const int load_bytes = ceil_div(tiling.box_pixels, 8) * 8 * kBoxBytes;
  const int stage_bytes =
      tiling.channel_teams * kSquareBytes + tiling.strip_teams * tiles.strip_loads * load_bytes;
  auto* partials = reinterpret_cast<float4*>(params.partials);
  const CorrelationArguments arguments{{params.input, plan.input_walk, 2, tiling.box_pixels},
                                       grad,
                                       tiles,
                                       plan.input_channels,
                                       plan.grad_channels,
                                       partials,
                                       plan.parts,
                                       steps,
                                       load_bytes,
                                       stage_bytes};
  const auto start = [&]<int kSquares>() {
    constexpr int kThreads = CorrelationBlock<kMethod, kSquares>::kThreads;
    require(tiles.teams() < kThreads / kTeamThreads, "no more warpgroups than were compiled");
    launch<correlate_kernel<kMethod, kSquares>>(
        context,
        {int64_t{tiles.tiles.divisor} * tiling.splits, kThreads,
         int(sizeof(CorrelationShared)) + tiling.stages * stage_bytes},
        arguments);
  };
  if constexpr (kMethod == Method::kParts) {
    dispatch_value<1, 2, 3>(tiling.squares, start);
  } else {
    dispatch_value<1, 2, 3, 4>(tiling.squares, start);
  }
  if (tiling.splits == 1) return;
  const int64_t quads = int64_t{tiles.tiles.divisor} * tiles.teams() * tiling.squares *
                        tiles.kSquareQuads * kTeamThreads;
  int ways = 1;
  while (ways < kShareThreads / kWarpSize && 16 * ways < tiling.splits) ways *= 2;
  launch<add_shares_kernel<Result<kMethod>>>(context, {quads * ways / kShareThreads, kShareThreads},
                                             tiles, partials, quads, ways);
}

}  // namespace hpc::sm90::conv
