// The weight's gradient: for each tap, a product that is summed over all pixels.
//
// A block keeps one tile's sums for its share of the pixels, and a second kernel adds the shares in
// a fixed order. Where a strip's squares are neighbouring taps, they are the same lines of shared
// memory, each starting further on. The walks then take in the padding, where the gradient is zero.
//
// TF32 instructions cannot sum across lines. So TF32 values are loaded as two halves of 32
// channels, which a warpgroup rewrites in place as a high and a low part in bf16, for three
// products.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "conv/implicit/sm90/gradient_tiles.cuh"
#include "conv/implicit/sm90/pass_back.cuh"
#include "conv/implicit/sm90/pixel_source.cuh"
#include "core/launch.cuh"
#include "tile/sm90/pipeline.cuh"

namespace hpc::sm90::conv {

struct CorrelationArguments {
  PixelSource input, grad;
  PassBackArguments pass_back;
  GradientTiles tiles;
  Channels input_channels, grad_channels;
  float4* partials;
  int parts, steps;
  int load_bytes, half_bytes;  // Only TF32 has a second half.
};

// The stages follow it. Each has the gradient's squares, and then the strips' loads. Any
// filters come last.
struct alignas(1024) CorrelationShared {
  PassBackShared pass_back;
  PipelineBarriers barriers;
  uint64_t converted[kMaxStages];
};

template <Method kMethod, int kSquares>
class CorrelationBlock {
  static constexpr bool kHasParts = kMethod == Method::kParts;
  static constexpr bool kConverts = kMethod == Method::kTf32;
  static constexpr bool kCanPassBack = !kHasParts && !kConverts;
  static constexpr int kRunSteps = 2;  // Of parts. Longer runs truncate more than fp32 rounds.
  static constexpr int kHalves = 1 + kConverts;
  using Barrier = cutlass::arch::ClusterBarrier;
  static constexpr int kQuads = kSquares * GradientTiles::kSquareQuads;
  using Sums = float[4 * kQuads];

 public:
  static constexpr int kTeams = kHasParts || kConverts || kSquares == 4 ? 2 : 3;
  static constexpr int kThreads = (kTeams + 1 + kConverts) * kTeamThreads;

  __device__ CorrelationBlock(const CorrelationArguments& arguments, CorrelationShared& shared)
      : arguments_(arguments),
        tiles_(arguments.tiles),
        tiling_(tiles_.tiling),
        shared_(shared),
        ring_(shared.barriers, tiling_.stages, 1) {
    // Shares take their steps in turn, so that all blocks move through the images together.
    split_ = tiles_.tiles.divmod(tile_, blockIdx.x);
    steps_ = ceil_div(arguments.steps - split_, tiling_.splits);
  }

  __device__ __forceinline__ void run(int warp) {
    const int producer = warp - kTeams * kTeamWarps;
    if (producer == 0) arguments_.grad.prefetch_map();
    if (producer == 1) arguments_.input.prefetch_map();
    if (kConverts && producer == 2 && cute::elect_one_sync()) {
#pragma unroll
      for (uint64_t& barrier : shared_.converted) Barrier::init(&barrier, kTeamWarps);
    }
    const bool passes_back = kCanPassBack && arguments_.pass_back.out;
    if (passes_back && producer == 2 && cute::elect_one_sync()) {
      PassBack<kMethod>::prepare(shared_.pass_back);
    }
    ring_.initialize(warp, 1 + tiling_.strip_teams, (tiles_.teams() + passes_back) * kTeamWarps);
    if (kConverts && producer >= kTeamWarps) {
      cutlass::arch::warpgroup_reg_dealloc<72>();
      convert();
    } else if (producer >= 0) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      if (producer == 0 && cute::elect_one_sync()) load_grad();
      if (producer > 0 && producer <= tiling_.strip_teams && cute::elect_one_sync()) {
        load_strip(producer - 1);
      }
    } else {
      cutlass::arch::warpgroup_reg_alloc<kConverts ? 192 : kTeams == 2 ? 224 : 152>();
      if (warp < tiles_.teams() * kTeamWarps) {
        consume(warp / kTeamWarps);
      } else if constexpr (kCanPassBack) {
        if (passes_back && warp / kTeamWarps == tiles_.teams()) pass_back(warp % kTeamWarps);
      }
    }
  }

 private:
  __device__ __forceinline__ int stage_bytes() const { return kHalves * arguments_.half_bytes; }

  __device__ __forceinline__ char* stage(int index) const {
    return reinterpret_cast<char*>(&shared_ + 1) + index * stage_bytes();
  }

  __device__ __forceinline__ void await_inputs() const {
    tiling_.runs_beside ? admit_next_kernel() : await_prior_kernels();
  }

  __device__ __forceinline__ int strip_offset(int strip_team) const {
    return tiling_.channel_teams * kSquareBytes +
           strip_team * tiles_.strip_loads * arguments_.load_bytes;
  }

  __device__ __forceinline__ int position_of(int step) const {
    return (split_ + step * tiling_.splits) * kSquareSide;
  }

  // What lies wholly outside the gradient is not loaded. It only reaches sums that are dropped.
  __device__ __forceinline__ int grad_squares(const Strip& strip) const {
    return min(tiling_.channel_teams,
               ceil_div(tiles_.out_channels.size - strip.out_channel, kSquareSide));
  }

  // Calls fill(load, the gradient's part, the input's part) for each step, where
  // load(offset in the stage, channel, row offset, column offset) brings 64 channels.
  template <class Fill>
  __device__ __forceinline__ void feed(const PixelSource& source, int bytes, Fill fill) {
    const int length = kHasParts ? kRunSteps : steps_;
    await_inputs();
#pragma unroll 1
    for (int first = 0; first < steps_; first += length) {
      Terms::for_each(kHasParts ? arguments_.parts : 1, [&](int grad_part, int input_part) {
#pragma unroll 1
        for (int step = first; step < min(first + length, steps_); ++step, ring_.advance()) {
          const Pixel start = source.in_images(position_of(step));
          uint64_t* full = ring_.acquire(kHalves * bytes);
          const auto load = [&](int offset, int channel, int row, int column) {
#pragma unroll
            for (int half = 0; half < kHalves; ++half) {
              source.load(stage(ring_.stage()) + half * arguments_.half_bytes + offset, full,
                          channel + half * (kSquareSide / 2), start, row, column);
            }
          };
          fill(load, grad_part, input_part);
        }
      });
    }
  }

  __device__ __forceinline__ void load_grad() {
    const Channels& channels = arguments_.grad_channels;
    const Strip strip = tiles_.strip(tile_, 0, 0);
    const int squares = grad_squares(strip);
    const int first = strip.group * channels.group_stride + strip.out_channel;
    feed(arguments_.grad, squares * kSquareBytes, [&](auto load, int part, int) {
#pragma unroll 1
      for (int i = 0; i < squares; ++i) {
        load(i * kSquareBytes, first + part * channels.part_stride + i * kSquareSide, 0, 0);
      }
    });
  }

  __device__ __forceinline__ void load_strip(int strip_team) {
    const Channels& channels = arguments_.input_channels;
    const Strip strip = tiles_.strip(tile_, 0, strip_team);
    const int loads =
        min(max(tiles_.loads - strip.index * tiles_.strip_loads, 0), tiles_.strip_loads);
    Square squares[kSquares];
#pragma unroll
    for (int i = 0; i < kSquares; ++i) {
      const Square square = tiles_.square(strip, i);
      squares[i] = {square.row * tiles_.rows.dilation, square.column * tiles_.columns.dilation,
                    strip.group * channels.group_stride + square.channel};
    }
    const int offset = strip_offset(strip_team);
    feed(arguments_.input, loads * tiling_.box_pixels * kBoxBytes, [&](auto load, int, int part) {
#pragma unroll
      for (int i = 0; i < kSquares; ++i) {
        if (i >= loads) break;
        load(offset + i * kSquareBytes, squares[i].channel + part * channels.part_stride,
             squares[i].row, squares[i].column);
      }
    });
  }

  // The high part is cut toward zero and kept finite, so an infinity meets no opposite sign.
  static __device__ __forceinline__ void cut(float first, float second, uint32_t& high,
                                             uint32_t& low) {
    asm("cvt.rz.satfinite.bf16x2.f32 %0, %2, %1;" : "=r"(high) : "f"(first), "f"(second));
    const float2 taken = unpack_pair<bf16>(high);
    low = pack_pair<bf16>(first - taken.x, second - taken.y);
  }

  // Both halves have the same swizzle, so a thread may rewrite any 16 bytes of both, alone.
  __device__ __forceinline__ void convert() {
    constexpr int kInFlight = 4;
    const int quads = arguments_.half_bytes / sizeof(float4);
#pragma unroll 1
    for (int step = 0; step < steps_; ++step, ring_.advance()) {
      auto* values = reinterpret_cast<float4*>(stage(ring_.stage()));
      ring_.await_full();
#pragma unroll 1
      for (int first = threadIdx.x % kTeamThreads; first < quads;
           first += kInFlight * kTeamThreads) {
        float4 left[kInFlight], right[kInFlight];
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          const int quad = first + i * kTeamThreads < quads ? first + i * kTeamThreads : first;
          left[i] = values[quad];
          right[i] = values[quads + quad];
        }
#pragma unroll
        for (int i = 0; i < kInFlight; ++i) {
          uint4 high, low;
          cut(left[i].x, left[i].y, high.x, low.x);
          cut(left[i].z, left[i].w, high.y, low.y);
          cut(right[i].x, right[i].y, high.z, low.z);
          cut(right[i].z, right[i].w, high.w, low.w);
          if (const int quad = first + i * kTeamThreads; quad < quads) {
            values[quad] = bits_as<float4>(high);
            values[quads + quad] = bits_as<float4>(low);
          }
        }
      }
      cutlass::arch::fence_view_async_shared();
      __syncwarp();
      if (threadIdx.x % kWarpSize == 0) Barrier::arrive(&shared_.converted[ring_.stage()]);
    }
  }

  // Replaces the sums by those of the next steps, of which there must be one.
  __device__ __forceinline__ void multiply(TileAddress grad, TileAddress input, int steps,
                                           Sums& sums) {
#pragma unroll 1
    for (int step = 0; step < steps; ++step, ring_.advance()) {
      const TileAddress a = grad.offset(stage_bytes(), ring_.stage());
      const TileAddress b = input.offset(stage_bytes(), ring_.stage());
      if constexpr (kConverts) {
        Barrier::wait(&shared_.converted[ring_.stage()], ring_.phase());
      } else {
        ring_.await_full();
      }
      constexpr Method kProduct = kConverts ? Method::kBf16 : kMethod;
      multiply_line<kProduct, false, false, kSlices>(a, b, step > 0, sums);
      cute::warpgroup_wait<1>();
      ring_.release_previous(step > 0);
      if constexpr (kConverts) {
        const int low = arguments_.half_bytes;
        multiply_line<kProduct, false, false, kSlices>(a.offset(low), b, true, sums);
        multiply_line<kProduct, false, false, kSlices>(a, b.offset(low), true, sums);
      }
    }
    await_products(sums);
    ring_.release_previous();
  }

  __device__ __forceinline__ void consume(int team) {
    const int channel_team = tiling_.channel_teams > 1 ? team : 0;
    const TileAddress grad = TileAddress::of(stage(0)).offset(kSquareBytes, channel_team);
    TileAddress input = TileAddress::of(stage(0)).offset(strip_offset(team - channel_team));
    if (tiling_.reuses) {
      input.start_and_square_stride +=
          (tiles_.columns.dilation * kBoxBytes - kSquareBytes) / 16 * (1 << 16);
    }
    await_inputs();
    Sums sums;
    if constexpr (kHasParts) {
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
#pragma unroll 1
      for (int left = steps_; left > 0; left -= kRunSteps) {
#pragma unroll 1
        for (int size = arguments_.parts - 1; size >= 0; --size) {
          Sums terms;
          multiply(grad, input, min(left, kRunSteps) * (size + 1), terms);
          Terms::add(size, terms, sums);
        }
      }
    } else {
      multiply(grad, input, steps_, sums);
    }
    store(team, sums);
    // Later kernels await only this one.
    if (tiling_.runs_beside) await_prior_kernels();
  }

  __device__ __forceinline__ void pass_back(int warp) {
    const Strip strip = tiles_.strip(tile_, 0, 0);
    const TileAddress strips = TileAddress::of(stage(0)).offset(strip_offset(0));
    await_inputs();
    const PassBack<kMethod> pass(arguments_.pass_back, shared_.pass_back, stage(tiling_.stages),
                                 warp, strip.out_channel, grad_squares(strip));
#pragma unroll 1
    for (int step = 0; step < steps_; ++step) {
      pass.step(ring_, strips.offset(stage_bytes(), ring_.stage()), position_of(step));
    }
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
  CorrelationShared& shared_;
  Pipeline ring_;
  int tile_, split_, steps_;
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

template <Method kMethod>
void correlate_by(const Context& context, const CorrelationParams& params) {
  const CorrelationPlan& plan = params.plan;
  const CorrelationTiling& tiling = plan.tiling;
  const GradientTiles tiles(params.out, plan);
  constexpr int kElementBytes = sizeof(Element<kMethod>);
  const PixelSource grad(params.grad, plan.grad_walk, kElementBytes, kSquareSide);
  const int steps = ceil_div(grad.positions(), kSquareSide);
  require(tiling.stages >= 2 && tiling.stages <= kMaxStages, "from 2 to 12 stages");
  require(tiling.splits <= steps, "no empty share");
  const int load_bytes = ceil_div(tiling.box_pixels, 8) * 8 * kBoxBytes;
  const int half_bytes =
      tiling.channel_teams * kSquareBytes + tiling.strip_teams * tiles.strip_loads * load_bytes;
  auto* partials = reinterpret_cast<float4*>(params.partials);
  PassBackArguments pass_back{};
  for (const auto& [filters, input_grad, layout] : params.pass_back) {
    require(tiles.strip_tiles.divisor == 1, "blocks that have all of the incoming gradient");
    pass_back = {filter_map(filters, layout, kElementBytes, kSquareSide), input_grad,
                 grad.positions(), tiles.out_channels.size, tiles.loads};
  }
  const int shared_bytes = sizeof(CorrelationShared) +
                           tiling.stages * half_bytes * kElementBytes / 2 +
                           tiling.channel_teams * pass_back.depth * kSquareBytes;
  const CorrelationArguments arguments{
      {params.input, plan.input_walk, kElementBytes, tiling.box_pixels},
      grad,
      pass_back,
      tiles,
      plan.input_channels,
      plan.grad_channels,
      partials,
      plan.parts,
      steps,
      load_bytes,
      half_bytes};
  const auto start = [&]<int kSquares>() {
    using Block = CorrelationBlock<kMethod, kSquares>;
    require(tiles.teams() + !params.pass_back.empty() <= Block::kTeams,
            "no more warpgroups than were compiled");
    launch<correlate_kernel<kMethod, kSquares>>(
        context, {int64_t{tiles.tiles.divisor} * tiling.splits, Block::kThreads, shared_bytes},
        arguments);
  };
  if constexpr (sizeof(Result<kMethod>) == 4) {
    dispatch_value<1, 2, 3>(tiling.squares, start);
  } else {
    dispatch_value<1, 2, 3, 4>(tiling.squares, start);
  }
  if (tiling.splits > 1) add_shares<Result<kMethod>>(context, tiles, partials);
}

}  // namespace hpc::sm90::conv
