#include "attention/wide/rows.cuh"
#include "attention/wide/sm90/hopper.h"
#include "core/launch.cuh"

namespace hpc::attention::wide {
namespace {

constexpr int kThreads = 256, kThreadPacks = 4;
// A block takes a square of this side.
constexpr int kSide = 64, kLinePacks = kSide / 4, kStride = kThreads / kLinePacks;

struct Job : Splitting {
  unsigned pieces, first_block;
};

struct Jobs {
  Job each[4];
};

__global__ void __launch_bounds__(kThreads)
    split_kernel(const __grid_constant__ Jobs jobs, unsigned squares) {
  const auto has_begun = [&](int index) { return blockIdx.x >= jobs.each[index].first_block; };
  const Job& job = jobs.each[has_begun(1) + has_begun(2) + has_begun(3)];
  const unsigned square = blockIdx.x - job.first_block, block = square / squares,
                 lane = block / job.pieces;
  const int batch = lane / job.parts.count, head = lane % job.parts.count;
  const int source_head = unsigned(head) / job.parts.copies;
  const int first = block % job.pieces * kSide + threadIdx.x / kLinePacks;
  const int column = square % squares * kSide + threadIdx.x % kLinePacks * 4;
  await_prior_kernels();
  float4 packs[kThreadPacks] = {};
#pragma unroll
  for (int i = 0; i < kThreadPacks; ++i) {
    const int row = first + i * kStride;
    if (row < job.parts.rows && column < job.depth) {
      packs[i] =
          *reinterpret_cast<float4*>(job.source.row<float>(batch, source_head, row) + column);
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
      *reinterpret_cast<uint2*>(target + part * squares * kSide) = {left.parts[part],
                                                                    right.parts[part]};
    }
  }
}

}  // namespace

void split_heads(const Context& context, int width, const std::array<Splitting, 4>& splittings) {
  const unsigned squares = width / kSide;
  Jobs jobs;
  int64_t blocks = 0;
  for (int i = 0; i < 4; ++i) {
    const Parts& parts = splittings[i].parts;
    const unsigned pieces = ceil_div(parts.rows, kSide);
    jobs.each[i] = {splittings[i], pieces, unsigned(blocks)};
    blocks += int64_t{parts.batch} * parts.count * pieces * squares;
  }
  launch<split_kernel>(context, {blocks, kThreads}, jobs, squares);
}

}  // namespace hpc::attention::wide
