#include "attention/wide/rows.cuh"
#include "attention/wide/sm90/forward.h"
#include "core/launch.cuh"

namespace hpc::attention::wide {
namespace {

constexpr int kThreads = 256, kThreadPacks = 4;

struct Job {
  Heads source;
  Parts parts;
  int depth;
  unsigned pieces, first_block;
};

struct Jobs {
  Job each[3];
};

template <int kDepth>
constexpr int kPieceRows = kThreads * kThreadPacks * 4 / kDepth;

template <int kDepth>
__global__ void __launch_bounds__(kThreads) split_kernel(const __grid_constant__ Jobs jobs) {
  constexpr int kLinePacks = kDepth / 4, kStride = kThreads / kLinePacks;
  const Job& job = jobs.each[(blockIdx.x >= jobs.each[1].first_block) +
                             (blockIdx.x >= jobs.each[2].first_block)];
  const unsigned block = blockIdx.x - job.first_block, lane = block / job.pieces;
  const int batch = lane / job.parts.count, head = lane % job.parts.count;
  const int first = block % job.pieces * kPieceRows<kDepth> + threadIdx.x / kLinePacks;
  const int column = threadIdx.x % kLinePacks * 4;
  await_prior_kernels();
  float4 packs[kThreadPacks] = {};
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    const int row = first + i * kStride;
    if (row < job.parts.rows && column < job.depth) {
      packs[i] = *reinterpret_cast<float4*>(job.source.row<float>(batch, head, row) + column);
    }
  }
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    const int row = first + i * kStride;
    if (row >= job.parts.rows) return;
    const SplitPair left = parts_of(packs[i].x, packs[i].y);
    const SplitPair right = parts_of(packs[i].z, packs[i].w);
    bf16* target = job.parts.heads.row<bf16>(batch, head, row) + column;
#pragma unroll
    for (int part = 0; part < kSplitParts; ++part) {
      *reinterpret_cast<uint2*>(target + part * kDepth) = {left.parts[part], right.parts[part]};
    }
  }
}

}  // namespace

void split_heads(const Context& context, const HopperParams& params) {
  const AttentionCall& call = params.call;
  Jobs jobs{{{call.q, params.q, call.size.depth},
             {call.k, params.k, call.size.depth},
             {call.v, params.v, call.size.value_depth}}};
  dispatch_value<64, 128>(params.tiling.depth, [&]<int kDepth>() {
    int64_t blocks = 0;
    for (Job& job : jobs.each) {
      job.pieces = ceil_div(job.parts.rows, kPieceRows<kDepth>), job.first_block = blocks;
      blocks += int64_t{job.parts.batch} * job.parts.count * job.pieces;
    }
    launch<split_kernel<kDepth>>(context, {blocks, kThreads}, jobs);
  });
}

}  // namespace hpc::attention::wide
