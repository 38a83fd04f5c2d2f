#include "core/launch.cuh"
#include "gemm/wide/sm90/output.cuh"

namespace hpc::sm90 {
namespace {

constexpr int kThreads = 256, kLoadsInFlight = 8;

// A warp is 2^team_bits teams, which share out the parts of the same packs.
template <int kSize>
__global__ void __launch_bounds__(kThreads)
    wide_split_sum_kernel(const __grid_constant__ Scheduler scheduler,
                          const __grid_constant__ WideOutput output, int team_bits) {
  using Values = Pack<float, kSize>;
  const Tiling& tiling = scheduler.tiling();
  const int thread = blockIdx.x * kThreads + threadIdx.x, lane = threadIdx.x % kWarpSize;
  const int teams = 1 << team_bits, team_lanes = kWarpSize >> team_bits;
  const int team = lane * teams / kWarpSize;
  const int index = (thread / kWarpSize * team_lanes + (lane & (team_lanes - 1))) * kSize;
  const int tile = index / output.tile_size, in_tile = index % output.tile_size;
  const Seat seat = scheduler.seat_of(tile);
  const Work work = scheduler.work(scheduler.first_split_unit() + scheduler.cluster_of(tile), seat);
  const auto comb =
      output.comb<kSize, 1>(output.window(work, seat, tiling, tiling.tile_m, tiling.tile_n),
                            in_tile / output.tile_columns, in_tile % output.tile_columns, 0);
  const int64_t part_stride =
      int64_t{tiling.split_patches} * scheduler.cluster_size() * output.tile_size;
  const int parts = comb.stored ? tiling.splits : 0;
  await_prior_kernels();

  Values sums = {};
#pragma unroll 1
  for (int first = team; first < parts; first += kLoadsInFlight * teams) {
    Values terms[kLoadsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kLoadsInFlight; ++i) {
      const int part = first + i * teams;
      if (part < parts) terms[i] = Values::load(output.partials + part * part_stride + index);
    }
#pragma unroll
    for (const Values& term : terms) sums = sums + term;
  }
#pragma unroll 1
  for (int distance = team_lanes; distance < kWarpSize; distance *= 2) {
#pragma unroll
    for (float& sum : sums.words) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  }
  if (team == 0) output.finish(comb, sums.words);
}

}  // namespace

void sum_wide_splits(const Context& context, const Scheduler& scheduler, const WideOutput& output) {
  const Tiling& tiling = scheduler.tiling();
  if (tiling.split_patches == 0) return;
  int team_bits = 0;
  while (team_bits < 3 && tiling.splits > kLoadsInFlight << team_bits) ++team_bits;
  const int sums = tiling.split_patches * scheduler.cluster_size() * output.tile_size;
  dispatch_value<1, 4>(output.packed ? 4 : 1, [&]<int kSize>() {
    launch<wide_split_sum_kernel<kSize>>(
        context, {(sums / kSize << team_bits) / kThreads, kThreads}, scheduler, output, team_bits);
  });
}

}  // namespace hpc::sm90
