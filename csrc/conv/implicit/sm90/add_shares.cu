#include "conv/implicit/sm90/gradient_tiles.cuh"
#include "core/launch.cuh"
#include "tile/sm90/cluster_sum.cuh"

namespace hpc::sm90::conv {
namespace {

constexpr int kShareThreads = 256;

// `ways` warps each add every `ways`-th share of the same quads.
template <class T>
__global__ void __launch_bounds__(kShareThreads, 4)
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

}  // namespace

template <class T>
void add_shares(const Context& context, const GradientTiles& tiles, const float4* partials) {
  const int64_t quads = int64_t{tiles.tiles.divisor} * tiles.teams() * tiles.tiling.squares *
                        tiles.kSquareQuads * kTeamThreads;
  int ways = 1;
  while (ways < kShareThreads / kWarpSize && 8 * ways < tiles.tiling.splits) ways *= 2;
  launch<add_shares_kernel<T>>(context, {quads * ways / kShareThreads, kShareThreads}, tiles,
                               partials, quads, ways);
}

template void add_shares<bf16>(const Context&, const GradientTiles&, const float4*);
template void add_shares<fp16>(const Context&, const GradientTiles&, const float4*);
template void add_shares<float>(const Context&, const GradientTiles&, const float4*);

}  // namespace hpc::sm90::conv
