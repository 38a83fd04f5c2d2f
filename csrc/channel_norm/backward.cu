#include "channel_norm/board.cuh"
#include "channel_norm/ring.cuh"
#include "device/activation.cuh"

namespace hpc::channel_norm {
namespace {

// As `BACKWARD` in hpc_ops/channel_norm/tiling.py.
constexpr int kAhead = 4;

// In a split launch, each group's weighted sums follow the blocks' partial ones.
__device__ __forceinline__ GradientSums* group_sums(const Norm& norm) {
  return static_cast<GradientSums*>(norm.workspace) + partial_index(norm, norm.view.samples, 0, 0);
}

struct Group {
  Statistics statistics;
  // The input's gradient gains `slope * (x - mean) + offset` through the statistics.
  float slope, offset;

  __device__ __forceinline__ void set_correction(const GradientSums& sums, const Grid& grid) {
    const GradientSums means = sums.times(-statistics.inverse_deviation * grid.element_share);
    offset = means.plain;
    slope = means.product * statistics.inverse_deviation;
  }
};

__device__ __forceinline__ void write_parameter_gradients(const BackwardParams& params, int channel,
                                                          const GradientSums& sums) {
  write(params.grad_weight, channel, sums.product);
  write(params.grad_bias, channel, sums.plain);
}

__host__ __device__ bool has_parameter_gradients(const BackwardParams& params) {
  return params.grad_weight.data != nullptr || params.grad_bias.data != nullptr;
}

// Whether a group's sums are all that a channel's parameters need, as in BatchNorm.
__host__ __device__ bool tile_has_whole_channels(const Norm& norm) {
  return norm.tiling.fused && norm.view.samples == 1 && norm.view.group == 1;
}

// The gradient before the activation, whose input is computed again and not stored.
template <Activation kKind, class T, class Walk>
__device__ __forceinline__ void through_activation(float (&grad)[Walk::kSize],
                                                   const Affine<Walk>& affine,
                                                   const Pack<T> (&packs)[3], bool has_residual) {
  affine.apply(grad, packs[0], packs[2], has_residual);
#pragma unroll
  for (int i = 0; i < Walk::kSize; ++i) {
    const float saved = kKind == Activation::kSigmoid ? activate<kKind, T>(grad[i]) : grad[i];
    grad[i] = activation_gradient<kKind, T>(saved, packs[1][i]);
  }
}

// Only a walk with one slot and no masks fits in 64 registers.
template <class T, class Walk>
__global__ void __launch_bounds__(kMaxThreads, (std::is_same_v<Walk, RunWalk<T, false>> ? 2 : 1))
    channel_norm_backward(const __grid_constant__ BackwardParams params,
                          const __grid_constant__ Grid grid, const Stages stages) {
  constexpr int kSize = Walk::kSize, kSlots = Walk::kSlots;
  const Norm& norm = params.norm;
  const Tile tile(norm, grid, stages);
  const Walk walk(norm, grid, tile);
  const Board<GradientSums, Group, Walk> board(norm, tile);
  Ring<T, Walk, 3, kAhead> ring(walk, board.end(stages), norm.tiling.ring,
                                {norm.x, params.grad, norm.residual});
  // After a merge the tensors were complete two kernels ago, so their copies need not wait for it.
  if (stages.measures) await_prior_kernels();
  stages.measures ? ring.start_out(walk.steps) : ring.start_back();
  if (!stages.measures) await_prior_kernels();

  board.load_channels();
  board.for_each_group([&](int i) {
    const int64_t index = tile.group_index(grid, i);
    const GradientSums sums = stages.measures ? GradientSums{} : group_sums(norm)[index];
    Group group{
        Statistics::of(norm.statistics[index], norm.statistics[grid.groups + index], norm.eps)};
    group.set_correction(sums, grid);
    board.groups[i] = group;
  });
  __syncthreads();
  const Affine<Walk> affine(board, walk);
  const auto group_of = [&](int slot) -> const Group& {
    return board.groups[board.channels[walk.place(slot).channel].group];
  };

  if (stages.measures) {
    GradientSums sums[kSlots] = {};
    with_activation(norm.activation, [&]<Activation kKind>() {
      ring.template run<kOut>(ring.has_residual(), [&](const Spot& spot, const auto& packs) {
        float grad[kSize];
        through_activation<kKind>(grad, affine, packs, ring.has_residual());
        // A pack of one channel is summed first, which shortens the chain of roundings.
        GradientSums of_pack{};
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          if (kSlots == 1 && !(spot.mask >> i & 1)) continue;
          (kSlots == 1 ? of_pack : sums[i % kSlots])
              .merge({grad[i], grad[i] * affine.centered(i, packs[0][i])});
        }
        if (kSlots == 1) sums[0].merge(of_pack);
        if (ring.has_residual()) store<T>(params.grad_residual, spot, grad);
        if (!norm.frozen) return;
#pragma unroll
        for (int i = 0; i < kSize; ++i) grad[i] *= affine.scale[i % kSlots];
        store<T>(params.grad_x, spot, grad);
      });
    });
    board.merge_channels(walk, norm.workspace != nullptr, [&](int slot) {
      return GradientSums{sums[slot].plain,
                          sums[slot].product * group_of(slot).statistics.inverse_deviation};
    });
    if (!norm.tiling.fused) return;
    board.share_totals();
    const bool writes_parameters = tile.part == 0 && tile_has_whole_channels(norm);
    board.merge_parts(
        norm.view.group,
        [&](int channel, const GradientSums& total) {
          return norm.view.group == 1 ? total : total.times(board.channels[channel].weight);
        },
        [&](int group, GradientSums total) {
          if (norm.view.group == 1) {
            if (writes_parameters)
              write_parameter_gradients(params, tile.first_channel + group, total);
            total = total.times(board.channels[group].weight);
          }
          board.groups[group].set_correction(total, grid);
        });
    board.stop_reading();
    ring.turn();
  }

  if (stages.applies) {
    float slope[kSlots], offset[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) {
      slope[slot] = group_of(slot).slope;
      offset[slot] = group_of(slot).offset;
    }
    with_activation(norm.activation, [&]<Activation kKind>() {
      ring.template run<kBack>(ring.has_residual(), [&](const Spot& spot, const auto& packs) {
        float grad[kSize];
        through_activation<kKind>(grad, affine, packs, ring.has_residual());
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const int slot = i % kSlots;
          grad[i] = fmaf(grad[i], affine.scale[slot],
                         fmaf(affine.centered(i, packs[0][i]), slope[slot], offset[slot]));
        }
        store<T>(params.grad_x, spot, grad);
      });
    });
  }
  if (norm.tiling.fused) board.await_readers();
}

// The first `groups` blocks each merge a group's sums, and the others a channel's.
__global__ void channel_norm_merge_gradients(const __grid_constant__ BackwardParams params,
                                             const __grid_constant__ Grid grid, const int groups) {
  const Norm& norm = params.norm;
  const auto* partials = static_cast<const GradientSums*>(norm.workspace);
  await_prior_kernels();
  if (blockIdx.x < groups) {
    const auto load = [&](int channel, int64_t index) {
      return partials[index].times(read(norm.weight, channel, 1.0f));
    };
    merge_block(
        norm.view.group * norm.tiling.parts,
        [&](int cell) { return with_partial(norm, grid, blockIdx.x, cell, load); },
        [&](const GradientSums& total) { group_sums(norm)[blockIdx.x] = total; });
  } else {
    const int channel = blockIdx.x - groups;
    merge_block(
        norm.view.samples * norm.tiling.parts,
        [&](int64_t cell) { return partials[partial_index(norm, 0, cell, channel)]; },
        [&](const GradientSums& total) { write_parameter_gradients(params, channel, total); });
  }
}

void merge_gradients(const Context& context, const BackwardParams& params, const Grid& grid) {
  const Norm& norm = params.norm;
  const int groups = norm.tiling.fused || norm.frozen ? 0 : grid.groups;
  const bool merges_channels = has_parameter_gradients(params) && !tile_has_whole_channels(norm);
  const int64_t sums = std::max<int64_t>(groups ? norm.view.group : 0, norm.view.samples);
  const LaunchShape shape{int64_t{groups} + (merges_channels ? norm.view.channels : 0),
                          merging_threads(sums * norm.tiling.parts)};
  launch<channel_norm_merge_gradients>(context, shape, params, grid, groups);
}

}  // namespace

void backward(const Context& context, const BackwardParams& params) {
  const Norm& norm = params.norm;
  const Grid grid(norm);
  const LaunchShape shape = grid.shape(norm, norm.tiling.fused);
  dispatch_walk(norm, [&]<class T, class Walk>() {
    constexpr auto kKernel = channel_norm_backward<T, Walk>;
    // With frozen statistics nothing waits for the sums, so the way out writes every gradient.
    const Stages first{.measures = true, .applies = norm.tiling.fused && !norm.frozen};
    launch<kKernel>(context, shape, params, grid, first);
    merge_gradients(context, params, grid);
    if (norm.tiling.fused || norm.frozen) return;
    BackwardParams rest = params;
    if (norm.residual != nullptr) {
      // The residual's gradient has been through the activation: one tensor fewer to read.
      rest.grad = params.grad_residual;
      rest.norm.residual = nullptr;
      rest.norm.activation = Activation::kNone;
    }
    launch<kKernel>(context, shape, rest, grid, Stages{.measures = false, .applies = true});
  });
}

}  // namespace hpc::channel_norm
