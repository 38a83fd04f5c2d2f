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

// A pack of one channel. Sums about one of so few values cancel little.
template <class T>
__device__ __forceinline__ void add(Moments (&moments)[1], const Pack<T>& x, unsigned mask) {
  if (mask == 0) return;
  float pivot = 0.0f, sum = 0.0f, squares = 0.0f;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) pivot = mask >> i & 1 ? x[i] : pivot;
#pragma unroll
  for (int i = 0; i < kPackSize<T>; ++i) {
    const float gap = mask >> i & 1 ? x[i] - pivot : 0.0f;
    sum += gap;
    squares = fmaf(gap, gap, squares);
  }
  const float count = __popc(mask), shift = sum * fast_reciprocal(count);
  moments[0].merge({count, pivot + shift, fmaf(-sum, shift, squares)});
}

// Saves a group's statistics for the backward pass, and moves the running ones towards them.
__device__ __forceinline__ void publish(const ForwardParams& params, const Grid& grid,
                                        int64_t group, float mean, float variance) {
  params.norm.statistics[group] = mean;
  params.norm.statistics[grid.groups + group] = variance;
  if (params.norm.frozen) return;
  const float old_mean = read(params.running_mean, group);
  const float old_variance = read(params.running_var, group);
  const float unbiased = variance * (grid.group_size / (grid.group_size - 1.0f));
  const float momentum = params.momentum;
  write(params.running_mean, group, (1.0f - momentum) * old_mean + momentum * mean);
  write(params.running_var, group, (1.0f - momentum) * old_variance + momentum * unbiased);
}

template <class T, class Walk>
__global__ void __launch_bounds__(kMaxThreads, 2)
    channel_norm_forward(const __grid_constant__ ForwardParams params,
                         const __grid_constant__ Grid grid, const Stages stages) {
  const Norm& norm = params.norm;
  const Tile tile(norm, grid, stages);
  const Walk walk(norm, grid, tile);
  const Board<Moments, Walk> board(norm, tile);
  Ring<T, Walk, 2, kAhead> ring(walk, board.end(), norm.tiling.ring, {norm.x, norm.residual});
  await_prior_kernels();

  if (stages.measures) {
    ring.start_out(stages.applies ? norm.tiling.ring : 0);
  } else {
    ring.start_back();
  }
  if (stages.applies) board.load_channels();

  if (stages.measures) {
    Moments moments[Walk::kSlots] = {};
    ring.template run<kOut>(
        [&](const Spot& spot, const auto& packs) { add(moments, packs[0], spot.mask); });
    board.merge_channels(walk, !stages.applies, [&](int slot) { return moments[slot]; });
    if (!stages.applies) return;
    board.share_totals();
    board.merge_parts(
        norm.view.group, [](int, const Moments& total) { return total; },
        [&](int group, const Moments& total) {
          board.groups[group] = Group::of(total.mean, total.squares / grid.group_size, norm.eps);
        });
    board.stop_reading();
    ring.turn();
  } else {
    for (int i = threadIdx.x; i < tile.groups; i += blockDim.x) {
      const int64_t group = tile.group_index(grid, i);
      board.groups[i] = Group::of(
          norm.frozen ? read(params.running_mean, group) : norm.statistics[group],
          norm.frozen ? read(params.running_var, group) : norm.statistics[grid.groups + group],
          norm.eps);
    }
    __syncthreads();
  }

  if (tile.part == 0 && (stages.measures || norm.frozen)) {
    for (int i = threadIdx.x; i < tile.groups; i += blockDim.x) {
      publish(params, grid, tile.group_index(grid, i), board.groups[i].mean,
              board.groups[i].variance);
    }
  }

  const Affine<Walk> affine(board, walk);
  with_activation(norm.activation, [&]<Activation kKind>() {
    ring.template run<kBack>([&](const Spot& spot, const auto& packs) {
      float values[Walk::kSize];
      affine.apply(values, packs[0], packs[1], ring.has_residual());
#pragma unroll
      for (float& value : values) value = activate<kKind, T>(value);
      store<T>(params.out, spot, values);
    });
  });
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
  merge_block(
      norm.view.group * norm.tiling.parts,
      [&](int cell) { return with_partial(norm, grid, blockIdx.x, cell, load); },
      [&](const Moments& total) {
        publish(params, grid, blockIdx.x, total.mean, total.squares / grid.group_size);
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
