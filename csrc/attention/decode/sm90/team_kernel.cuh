// Decoding on Hopper where there is so little work that latency decides. Each key head is cut
// evenly among the hands of a cluster, so no hand needs the other sequences' lengths.
//
// The kernel before this one seldom changes the length. So a hand sets out from a guess at it, and
// starts over if that has turned out wrong by the time that the first keys arrive.
#pragma once

#include "attention/decode/attend.cuh"
#include "attention/decode/sm90/team.cuh"

namespace hpc::attention::decode {

template <class Team>
struct GuessedStart {
  const DecodeCall& call;
  int batch, guess;
  Length& length;
  bool is_first;

  __device__ __forceinline__ void before_loads() const {
    // Here it also keeps the compiler from moving the next wait ahead of the set-up.
    if (is_first) Team::await_members();
    await_prior_kernels(false);
    length = Length::of<true>(call, batch);
  }

  __device__ __forceinline__ bool meet() const {
    admit_next_kernel();
    // Or the compiler would wait for the length before the loads.
    sm80::compute_now(length.low), sm80::compute_now(length.high);
    return !__syncthreads_or(length.keys(call) != guess);
  }
};

template <class T, int kDepth>
__global__ void __maxnreg__(kRegisters<kDepth * sizeof(T)>)
    team_kernel(const __grid_constant__ Job job) {
  using Layout = Staged<T, kDepth>;
  extern __shared__ __align__(128) char shared[];
  const DecodeShape& shape = job.shape;
  const RowTile tile(job, 0);
  const int ring_bytes = shape.stages * Layout::kStageBytes;
  char* rings = shared + Layout::kQueryBytes;
  const int key_head = blockIdx.x / job.by_team, batch = key_head / job.by_kv_heads;
  const Place place{batch, key_head - batch * job.call.size.kv_heads};
  Length length = Length::of<true>(job.call, batch);
  const Team<T, kDepth> team(job, tile, rings + shape.warps * ring_bytes);
  clear_unused_queries<T, kDepth>(shared, tile);
  team.open();

#pragma unroll 1
  for (bool is_first = true;; is_first = false) {
    const Request request = Shares(job, tile).request_for(length.keys(job.call));
    const int each = (request.cost - 1) / job.by_team + 1;
    if (attend<T, kDepth>(
            job, tile, request, place, {team.rank() * each, (team.rank() + 1) * each}, shared,
            rings + threadIdx.x / kWarpSize * ring_bytes,
            GuessedStart<Team<T, kDepth>>{job.call, batch, request.cached, length, is_first})) {
      break;
    }
    sm80::await_copy_groups<0>();
    __syncthreads();
  }
  __syncthreads();
#pragma unroll 1
  for (unsigned i = 4 * threadIdx.x; i < tile.rows * kDepth; i += 4 * blockDim.x) {
    team.send(merge_warps<kDepth>(rings, shape.warps, ring_bytes, i / kDepth, i % kDepth), i / 4);
  }
  // The first warps merge, so the others go first here, one of each block.
  const unsigned turn = (shape.warps - 1 - threadIdx.x / kWarpSize) * gridDim.x + blockIdx.x;
  if (job.call.appended.count) {
    store_appended<T>(job, turn * kWarpSize + threadIdx.x % kWarpSize, gridDim.x * blockDim.x);
  }
  team.merge(place);
}

template <class T>
void decode_in_teams_as(const Context& context, const DecodeParams& params) {
  constexpr int kPortableCluster = 8;
  const DecodeShape& shape = params.shape;
  dispatch_value<64, 128, 256>(shape.depth, [&]<int kDepth>() {
    constexpr auto kKernel = team_kernel<T, kDepth>;
    const Job job(params);
    const int bytes = ring_block_bytes<T, kDepth>(shape) +
                      Team<T, kDepth>::inbox_bytes(shape.team, job.group * job.call.size.queries);
    require(shape.shared_bytes == bytes && shape.row_tiles == 1 && shape.team > 1,
            "a team that the kernel can be");
    if (shape.team > kPortableCluster) {
      check_cuda(cudaFuncSetAttribute(kKernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1),
                 "allowing a large cluster");
    }
    launch<kKernel>(context, {shape.hands, shape.warps * kWarpSize, bytes, shape.team}, job);
  });
}

}  // namespace hpc::attention::decode
