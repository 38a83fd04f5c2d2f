// The forward pass and the input gradient, as a persistent, warp-specialised kernel.
//
// Filters are on the instruction's 64-row side and pixels on its wide side, so that few channels
// still fill it. The two have separate rings, since a tile of pixels may serve several taps: the
// walk then takes in the padding too, which makes a tap's pixels the same lines, further on. The
// sums at those extra positions are dropped.
#pragma once

#include <cutlass/arch/reg_reconfig.h>

#include "conv/implicit/sm90/gather_epilogue.cuh"
#include "conv/implicit/sm90/gather_work.cuh"
#include "tile/sm90/pipeline.cuh"
#include "tile/split_sum.cuh"

namespace hpc::sm90::conv {

constexpr int kGatherTeams = 2;
constexpr int kGatherThreads = (kGatherTeams + 1) * kTeamThreads;

struct GatherArguments {
  CUtensorMap filters;
  PixelSource pixels;
  GatherSchedule schedule;
  GatherOutputs outputs;
  Channels channels;
  Extent out_channels;
  int64_t out_image_stride;
  bool filters_k_major;
  int pixel_stage_bytes, filter_stage_bytes;
  SplitSums splits;
};

// The filters' stages follow it, and then the pixels'. The planner knows the sizes.
struct alignas(1024) GatherShared {
  TeamScratch scratch[kGatherTeams];
  PipelineBarriers filter_barriers, pixel_barriers;
};

template <Method kMethod, int kPixels>
class GatherBlock {
  static constexpr int kParts = kMethod == Method::kParts ? 3 : 1;
  static constexpr int kLineChannels = kBoxBytes / sizeof(Element<kMethod>);
  using Sums = float[kPixels / 2];

 public:
  __device__ GatherBlock(const GatherArguments& arguments, GatherShared& shared)
      : arguments_(arguments),
        schedule_(arguments.schedule),
        tiling_(schedule_.tiling),
        shared_(shared),
        filter_ring_(shared.filter_barriers, tiling_.filter_stages, 1),
        pixel_ring_(shared.pixel_barriers, tiling_.pixel_stages, 1) {}

  __device__ __forceinline__ void run(int warp) {
    const int producer = warp - kGatherTeams * kTeamWarps;
    const int teams = tiling_.channel_teams * tiling_.pixel_teams;
    if (producer == 0) cute::prefetch_tma_descriptor(&arguments_.filters);
    if (producer == 1) arguments_.pixels.prefetch_map();
    pixel_ring_.prepare(warp - 2, 1, teams * kTeamWarps);
    filter_ring_.initialize(warp, 1, teams * kTeamWarps);
    if (producer >= 0) {
      cutlass::arch::warpgroup_reg_dealloc<40>();
      if (producer == 0 && cute::elect_one_sync()) load_filters();
      if (producer == 1 && cute::elect_one_sync()) load_pixels();
    } else {
      cutlass::arch::warpgroup_reg_alloc<232>();
      if (warp < teams * kTeamWarps) consume(warp);
    }
  }

 private:
  __device__ __forceinline__ char* filter_stage(int stage) const {
    return reinterpret_cast<char*>(&shared_ + 1) + stage * arguments_.filter_stage_bytes;
  }

  __device__ __forceinline__ char* pixel_stage(int stage) const {
    return filter_stage(tiling_.filter_stages) + stage * arguments_.pixel_stage_bytes;
  }

  // Calls load(step, filters' part, pixels' part) for every step of the work.
  template <class Load>
  __device__ __forceinline__ void for_each_load(const GatherWork& work, Load load) const {
    schedule_.for_each_run<kMethod>(work, [&](Step& step, int steps) {
      const Step first = step;
      Terms::for_each(kParts, [&](int filter_part, int pixel_part) {
        step = first;
#pragma unroll 1
        for (int i = 0; i < steps; ++i, work.advance(step)) load(step, filter_part, pixel_part);
      });
    });
  }

  __device__ __forceinline__ void load_filters() {
    const Taps &rows = schedule_.rows, &columns = schedule_.columns;
    const auto hint = static_cast<uint64_t>(CacheHint::EVICT_NORMAL);
    int squares = tiling_.channel_teams;
    schedule_.for_each_work([&](const GatherWork& work) {
      const int first_tap =
          rows.phases[work.row_phase].first_tap + columns.phases[work.column_phase].first_tap;
      for_each_load(work, [&](const Step& step, int part, int) {
        const int tap = first_tap + step.row * rows.tap_step + step.column * columns.tap_step;
        uint64_t* full = filter_ring_.acquire(squares * kSquareBytes);
#pragma unroll
        for (int square = 0; square < kGatherTeams; ++square) {
          if (square >= squares) break;
          const int summed = step.chunk * kLineChannels, out = work.channel + square * kSquareSide;
          const int dense = arguments_.filters_k_major ? summed : out;
          const int line = arguments_.filters_k_major ? out : summed;
          cute::SM90_TMA_LOAD_5D::copy(&arguments_.filters, full, hint,
                                       filter_stage(filter_ring_.stage()) + square * kSquareBytes,
                                       dense, line, tap, work.group, part);
        }
        filter_ring_.advance();
      });
      if (tiling_.keeps_filters) squares = 0;
    });
  }

  __device__ __forceinline__ void load_pixels() {
    const Taps &rows = schedule_.rows, &columns = schedule_.columns;
    const PixelSource& source = arguments_.pixels;
    const Channels& channels = arguments_.channels;
    schedule_.for_each_work([&](const GatherWork& work) {
      const Pixel start = source.in_images(work.position);
      const int first_row = rows.phases[work.row_phase].first_offset;
      const int first_column = columns.phases[work.column_phase].first_offset;
      int served = 0;
      for_each_load(work, [&](const Step& step, int, int part) {
        if (--served > 0) return;
        served = work.load_steps;
        source.load(pixel_stage(pixel_ring_.stage()),
                    pixel_ring_.acquire(tiling_.box_pixels * kBoxBytes),
                    work.group * channels.group_stride + part * channels.part_stride +
                        step.chunk * kLineChannels,
                    start, (first_row + step.row * rows.offset_step) * rows.load_shift,
                    (first_column + step.column * columns.offset_step) * columns.load_shift);
        pixel_ring_.advance();
      });
    });
  }

  // Replaces the sums by those of `repeats` passes over some steps, of which there must be one.
  template <bool kKMajor>
  __device__ __forceinline__ void multiply(const GatherWork& work, TileAddress filters,
                                           TileAddress pixels, Step& step, int steps, int repeats,
                                           Sums& sums) {
    const Taps &rows = schedule_.rows, &columns = schedule_.columns;
    const int row_lines = rows.offset_step * rows.line_shift;
    const int column_lines = columns.offset_step * columns.line_shift;
    const Step first = step;
    bool has_begun = false;
    int served = 0;
#pragma unroll 1
    for (; repeats > 0; --repeats) {
      step = first;
#pragma unroll 1
      for (int i = 0; i < steps; ++i) {
        const TileAddress a = filters.offset(arguments_.filter_stage_bytes, filter_ring_.stage());
        const TileAddress b =
            pixels.offset(arguments_.pixel_stage_bytes, pixel_ring_.stage())
                .offset(kBoxBytes, step.row * row_lines + step.column * column_lines);
        const int slices = step.chunk + 1 < schedule_.chunks ? kSlices : schedule_.last_slices;
        pixel_ring_.await_full();
        filter_ring_.await_full();
        const auto start = [&]<int kCount>() {
          multiply_line<kMethod, kKMajor, true, kCount>(a, b, has_begun, sums);
        };
        if (slices == kSlices) {
          start.template operator()<kSlices>();
        } else if (slices == 2) {
          start.template operator()<2>();
        } else {
          slices == 1 ? start.template operator()<1>() : start.template operator()<3>();
        }
        cute::warpgroup_wait<1>();
        filter_ring_.release_previous(has_begun);
        pixel_ring_.release_previous(has_begun && served == 0);
        has_begun = true;
        filter_ring_.advance();
        if (++served == work.load_steps) {
          served = 0;
          pixel_ring_.advance();
        }
        work.advance(step);
      }
    }
    await_products(sums);
    filter_ring_.release_previous();
    pixel_ring_.release_previous();
  }

  __device__ __forceinline__ void add_up(const GatherWork& work, TileAddress filters,
                                         TileAddress pixels, Sums& sums) {
    const Taps &rows = schedule_.rows, &columns = schedule_.columns;
    pixels = pixels.offset(kBoxBytes,
                           rows.phases[work.row_phase].first_offset * rows.line_shift +
                               columns.phases[work.column_phase].first_offset * columns.line_shift);
    if (kParts > 1 || work.steps == 0) {
#pragma unroll
      for (float& sum : sums) sum = 0.0f;
      if (work.steps == 0) return;
    }
    // Left undefined, they would keep their registers while the tile is stored.
    [[maybe_unused]] Sums terms = {};
    schedule_.for_each_run<kMethod>(work, [&](Step& step, int steps) {
      if constexpr (kParts > 1) {
        const Step first = step;
#pragma unroll 1
        for (int size = kParts - 1; size >= 0; --size) {
          step = first;
          multiply<true>(work, filters, pixels, step, steps, size + 1, terms);
          Terms::add(size, terms, sums);
        }
      } else if (kMethod == Method::kTf32 || arguments_.filters_k_major) {
        multiply<true>(work, filters, pixels, step, steps, 1, sums);
      } else {
        multiply<kMethod == Method::kTf32>(work, filters, pixels, step, steps, 1, sums);
      }
    });
  }

  __device__ __forceinline__ int64_t out_offset(const GatherWork& work, int position) const {
    const Taps &rows = schedule_.rows, &columns = schedule_.columns;
    const Pixel pixel = arguments_.pixels.in_grid(position);
    const int row = pixel.row * rows.phase_count + work.row_phase;
    const int column = pixel.column * columns.phase_count + work.column_phase;
    const bool exists =
        position < arguments_.pixels.positions() & row < rows.out.size & column < columns.out.size;
    const int64_t offset = pixel.image * arguments_.out_image_stride + row * rows.out.stride +
                           column * columns.out.stride;
    return exists ? offset : -1;
  }

  __device__ __forceinline__ void consume(int warp) {
    const int team = warp / kTeamWarps;
    const int channel_team = tiling_.channel_teams > 1 ? team : 0;
    const int first_pixel = (team - channel_team) * kPixels;
    const TileAddress filters = TileAddress::of(filter_stage(0)).offset(kSquareBytes, channel_team);
    const TileAddress pixels = TileAddress::of(pixel_stage(0)).offset(kBoxBytes, first_pixel);
    GatherEpilogue<Result<kMethod>, kPixels> epilogue(
        arguments_.outputs, arguments_.out_channels.stride, shared_.scratch[team], team);
    // With a lead, one warpgroup multiplies while the other stores, from then on.
    if (team == 1 && tiling_.lead_nanoseconds) {
      pixel_ring_.await_full();
      __nanosleep(tiling_.lead_nanoseconds);
    }
    schedule_.for_each_work([&](const GatherWork& work) {
      const int channel = work.channel + channel_team * kSquareSide;
      const int group_channels = arguments_.out_channels.size;
      epilogue.aim_at(
          work.group * group_channels + channel, group_channels - channel,
          [&](int pixel) { return out_offset(work, work.position + first_pixel + pixel); });
      Sums sums;
      add_up(work, filters, pixels, sums);
      if (tiling_.splits > 1) {
        constexpr int kWarps = kGatherTeams * kTeamWarps;
        const int slab = work.slot * kWarps + warp, stride = schedule_.slots * kWarps;
        if (work.part) return arguments_.splits.publish(sums, slab + (work.part - 1) * stride);
        arguments_.splits.gather(sums, slab, stride, tiling_.splits - 1);
      }
      epilogue.store(sums);
    });
  }

  const GatherArguments& arguments_;
  const GatherSchedule& schedule_;
  const GatherTiling& tiling_;
  GatherShared& shared_;
  Pipeline filter_ring_, pixel_ring_;
};

template <Method kMethod, int kPixels>
__global__ void __launch_bounds__(kGatherThreads, 1)
    gather_kernel(const __grid_constant__ GatherArguments arguments) {
  extern __shared__ __align__(1024) char gather_shared[];
  // A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t base = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(gather_shared), 0);
  auto& shared = *static_cast<GatherShared*>(__cvta_shared_to_generic(base));
  GatherBlock<kMethod, kPixels>(arguments, shared).run(warp);
}

template <Method kMethod>
void gather_by(const Context& context, const GatherParams& params) {
  constexpr int kElementBytes = sizeof(Element<kMethod>);
  const GatherPlan& plan = params.plan;
  const GatherTiling& tiling = plan.tiling;
  require(std::max(tiling.pixel_stages, tiling.filter_stages) <= kMaxStages, "at most 12 stages");
  require(tiling.splits <= SplitSums::kMaxParts + 1, "a sum in at most 33 parts");
  const PixelSource pixels(params.pixels, plan.walk, kElementBytes, tiling.box_pixels);
  const GatherSchedule schedule(plan, kElementBytes, pixels.positions());
  const GatherArguments arguments{
      filter_map(params.filters, plan.filters, kElementBytes, kSquareSide),
      pixels,
      schedule,
      params.outputs,
      plan.channels,
      plan.out_channels,
      plan.out_image_stride,
      plan.filters_k_major,
      ceil_div(tiling.box_pixels, 8) * 8 * kBoxBytes,
      tiling.channel_teams * kSquareBytes,
      {params.partials, (tiling.splits - 1) * schedule.slots * kGatherTeams * kTeamWarps,
       16 * tiling.pixels}};
  const int shared_bytes = sizeof(GatherShared) +
                           tiling.pixel_stages * arguments.pixel_stage_bytes +
                           tiling.filter_stages * arguments.filter_stage_bytes;
  const auto start = [&]<int kPixels>() {
    launch<gather_kernel<kMethod, kPixels>>(context, {tiling.blocks, kGatherThreads, shared_bytes},
                                            arguments);
  };
  if constexpr (kMethod == Method::kParts) {
    dispatch_value<64, 128, 192>(tiling.pixels, start);
  } else {
    dispatch_value<64, 128, 192, 256>(tiling.pixels, start);
  }
}

}  // namespace hpc::sm90::conv
