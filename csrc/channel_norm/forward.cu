#include "channel_norm/board.cuh"
#include "channel_norm/ring.cuh"
#include "device/activation.cuh"

namespace hpc::channel_norm {
namespace {

// As `FORWARD` in hpc_ops/channel_norm/tiling.py.
constexpr int kAhead = 8;

// Welford's update for each column. Those that the thread does not own are never looked at.
template <class T>
__device__ __forceinline__ void add(Moments (&moments)[kPackSize<T>], const Pack<T>& x, unsigned) {
  const float count = moments[0].count + 1.0f, share = fast_reciprocal(count);
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    const float gap = x[i] - moments[i].mean;
    const float mean = fmaf(gap, share, moments[i].mean);
    moments[i] = {count, mean, fmaf(gap, x[i] - mean, moments[i].squares)};
  }
}

// The same update for a whole pack of one channel. The first is taken about one of its own values.
template <class T>
__device__ __forceinline__ void add(Moments (&moments)[1], const Pack<T>& x, unsigned mask) {
  float count = moments[0].count, mean = moments[0].mean;
  if (count == 0.0f) {
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) mean = mask >> i & 1 ? x[i] : mean;
  }
  float gaps = 0.0f, gap_squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    const float gap = mask >> i & 1 ? x[i] - mean : 0.0f;
    gaps += gap;
    gap_squares = fmaf(gap, gap, gap_squares);
  }
  count += __popc(mask);
  const float shift = gaps * fast_reciprocal(fmaxf(count, 1.0f));
  moments[0] = {count, mean + shift, moments[0].squares + fmaf(-gaps, shift, gap_squares)};
}

struct Running {
  float mean, variance;

  static __device__ __forceinline__ Running of(const ForwardParams& params, int group) {
    return {read(params.running_mean, group), read(params.running_var, group)};
  }
};

struct Group {
  Statistics statistics;
  Running running;
};

// Saves a group's statistics for the backward pass, and moves the running ones towards them.
__device__ __forceinline__ void publish(const ForwardParams& params, const Grid& grid,
                                        int64_t group, float mean, float variance,
                                        const Running& old) {
  params.norm.statistics[group] = mean;
  params.norm.statistics[grid.groups + group] = variance;
  if (params.norm.frozen) return;
  const float momentum = params.momentum, unbiased = variance * grid.bessel;
  write(params.running_mean, group, (1.0f - momentum) * old.mean + momentum * mean);
  write(params.running_var, group, (1.0f - momentum) * old.variance + momentum * unbiased);
}

template <bool kResidual, class T, class Walk>
__device__ __forceinline__ void normalize(const ForwardParams& params, const Affine<Walk>& affine,
                                          Ring<T, Walk, 2, kAhead>& ring) {
  with_activation(params.norm.activation, [&]<Activation kKind>() {
    ring.template run<kBack>(kResidual, [&](const Spot& spot, const auto& packs) {
      float values[Walk::kSize];
      affine.apply(values, packs[0], packs[1], kResidual);
#pragma unroll
      for (float& value : values) value = activate<kKind, T>(value);
      store<T>(params.out, spot, values);
    });
  });
}

template <class T, class Walk>
__global__ void __launch_bounds__(kMaxThreads, 2)
    channel_norm_forward(const __grid_constant__ ForwardParams params,
                         const __grid_constant__ Grid grid, const Stages stages) {
  const Norm& norm = params.norm;
  const Tile tile(norm, grid, stages);
  const Walk walk(norm, grid, tile);
  const Board<Moments, Group, Walk> board(norm, tile);
  Ring<T, Walk, 2, kAhead> ring(walk, board.end(stages), norm.tiling.ring, {norm.x, norm.residual});
  // After a merge the tensors were complete two kernels ago, so their copies need not wait for it.
  const bool follows_merge = !stages.measures && !norm.frozen;
  if (!follows_merge) await_prior_kernels();
  stages.measures ? ring.start_out(stages.applies ? norm.tiling.ring : 0) : ring.start_back();
  if (follows_merge) await_prior_kernels();

  if (stages.applies) {
    board.load_channels();
    board.for_each_group([&](int i) {
      const int64_t index = tile.group_index(grid, i);
      const Running known =
          follows_merge ? Running{norm.statistics[index], norm.statistics[grid.groups + index]}
                        : Running::of(params, index);
      board.groups[i] = {Statistics::of(known.mean, known.variance, norm.eps), known};
    });
  }

  if (stages.measures) {
    Moments moments[Walk::kSlots] = {};
    ring.template run<kOut>(
        false, [&](const Spot& spot, const auto& packs) { add(moments, packs[0], spot.mask); });
    board.merge_channels(walk, !stages.applies, [&](int slot) { return moments[slot]; });
    if (!stages.applies) return;
    ring.turn();
    board.share_totals();
    board.merge_parts(
        norm.view.group, [](int, const Moments& total) { return total; },
        [&](int group, const Moments& total) {
          board.groups[group].statistics =
              Statistics::of(total.mean, total.squares * grid.element_share, norm.eps);
        });
    board.stop_reading();
  } else {
    __syncthreads();
  }

  const Affine<Walk> affine(board, walk);
  // Within the loop, an absent residual would cost a quarter of its instructions.
  ring.has_residual() ? normalize<true>(params, affine, ring)
                      : normalize<false>(params, affine, ring);

  if (tile.part == 0 && !follows_merge) {
    board.for_each_group([&](int i) {
      const Group group = board.groups[i];
      publish(params, grid, tile.group_index(grid, i), group.statistics.mean,
              group.statistics.variance, group.running);
    });
  }
  if (stages.measures) board.await_readers();
}

// A block for each group.
__global__ void channel_norm_merge_moments(const __grid_constant__ ForwardParams params,
                                           const __grid_constant__ Grid grid) {
  const Norm& norm = params.norm;
  await_prior_kernels();
  const auto load = [&](int, int64_t index) {
    return static_cast<Moments*>(norm.workspace)[index];
  };
  const Running running = Running::of(params, blockIdx.x);
  merge_block(
      norm.view.group * norm.tiling.parts,
      [&](int cell) { return with_partial(norm, grid, blockIdx.x, cell, load); },
      [&](const Moments& total) {
        publish(params, grid, blockIdx.x, total.mean, total.squares * grid.element_share, running);
      });
}

}  // namespace

void forward(const Context& context, const ForwardParams& params) {
  const Norm& norm = params.norm;
  const Grid grid(norm);
  dispatch_walk(norm, [&]<class T, class Walk>() {
    const auto run = [&](Stages stages) {
      const LaunchShape shape = grid.shape(norm, stages.measures && stages.applies);
      launch<channel_norm_forward<T, Walk>>(context, shape, params, grid, stages);
    };
    if (norm.frozen || norm.tiling.fused) return run({.measures = !norm.frozen, .applies = true});
    run({.measures = true, .applies = false});
    const int threads = merging_threads(norm.view.group * norm.tiling.parts);
    launch<channel_norm_merge_moments>(context, {grid.groups, threads}, params, grid);
    run({.measures = false, .applies = true});
  });
}

}  // namespace hpc::channel_norm
