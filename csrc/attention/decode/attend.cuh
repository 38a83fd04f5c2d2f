// A block's pass over a key head. The warps of a block share a tile of rows and take its keys in
// turns, each through a ring of stages of its own, so that they meet only at the ends of a key
// head.
#pragma once

#include "attention/decode/parts.cuh"
#include "attention/decode/products.cuh"
#include "core/launch.cuh"

namespace hpc::attention::decode {

constexpr int kMaxWarps = 8;
// A multiprocessor then holds 16, 12 or 8 warps.
template <int kRowBytes>
constexpr int kRegisters = kRowBytes == 128   ? 128
                           : kRowBytes == 256 ? 168
                                              : 255;

__device__ __forceinline__ void await_oldest_stage(int stages) {
  stages == 2   ? sm80::await_copy_groups<1>()
  : stages == 3 ? sm80::await_copy_groups<2>()
                : sm80::await_copy_groups<3>();
}

template <class T, int kDepth>
__device__ __forceinline__ void load_queries(char* target, const DecodeCall& call,
                                             const RowTile& tile, const Place& place) {
  using Layout = Staged<T, kDepth>;
#pragma unroll 1
  for (unsigned i = threadIdx.x; i < tile.rows * Layout::kPacks; i += blockDim.x) {
    const int row = i / Layout::kPacks, column = i % Layout::kPacks * kPackSize<T>;
    const T* source = call.q.row<T>(place.batch, tile.head(place.head, row), tile.query(row));
    sm80::copy_pack(sm80::shared_address(target) + row * Layout::kPitch + column * sizeof(T),
                    source + column, column < call.size.depth);
  }
}

struct PlainStart {
  __device__ __forceinline__ void before_loads() const {}
  __device__ __forceinline__ bool meet() const { return __syncthreads(), true; }
};

// For the whole block. Each warp leaves its part of these rounds at the start of its ring. Gives up
// and returns false if `start.meet()` does, which is the barrier after the first loads.
template <class T, int kDepth, class Start = PlainStart>
__device__ __forceinline__ bool attend(const Job& job, const RowTile& tile, const Request& request,
                                       const Place& place, Range rounds, char* queries, char* ring,
                                       Start start = {}) {
  using Layout = Staged<T, kDepth>;
  const DecodeCall& call = job.call;
  const int stages = job.shape.stages, stride = job.shape.warps * kStepKeys;
  const auto [begin, end] = request.keys(job, rounds);
  const int first_key = begin + threadIdx.x / kWarpSize * kStepKeys;
  StepLoader<T, kDepth> loader(job, place.batch, place.head, request.cached,
                               {request.seen.begin, end}, first_key, stride);

  Range seen[2];
  tile.find_keys_seen(seen, request.sequence);
  float sums[kDepth / 2] = {};
  RunningSoftmax softmax = empty_softmax();

  start.before_loads();
  loader.start();
  // The first turns only fill the ring: one copy of the loader is less code to fetch.
  const int opening_key = first_key - (stages - 1) * stride;
  int stage = 0;
#pragma unroll 1
  for (int key = opening_key; key < end || key <= first_key; key += stride) {
    loader.load_next(ring + stage * Layout::kStageBytes);
    if (key == opening_key) load_queries<T, kDepth>(queries, call, tile, place);
    sm80::close_copy_group();
    stage = stage + 1 == stages ? 0 : stage + 1;
    if (key < first_key) continue;
    await_oldest_stage(stages);
    // The first group has the queries too, which all warps have loaded together.
    if (key == first_key && !start.meet()) return false;
    if (key >= end) break;
    __syncwarp();

    const char* keys = ring + stage * Layout::kStageBytes;
    float scores[kStepScores];
    Products<T, kDepth>::score(scores, queries, keys, tile.rows);
    scale_and_cap<T>(scores, call.scoring);
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      const int own = key + lane_column() + column_of(i);
      if (!holds(seen[half_of(i)], own)) scores[i] = -INFINITY;
    }
    if (softmax.weigh<false>(scores, kLog2E)) softmax.correct(sums);
    Products<T, kDepth>::add_values(sums, scores, keys + Layout::kSideBytes, tile.rows);
    __syncwarp();
  }
  store_warp_part<kDepth>(reinterpret_cast<float*>(ring), sums, softmax, tile.rows);
  return true;
}

// Unused rows of queries stay zero: the softmax's roundings depend on all rows of a warp.
template <class T, int kDepth>
__device__ __forceinline__ void clear_unused_queries(char* queries, const RowTile& tile) {
  using Layout = Staged<T, kDepth>;
#pragma unroll 1
  for (int i = tile.rows * Layout::kPitch + threadIdx.x * sm80::kPackBytes; i < Layout::kQueryBytes;
       i += blockDim.x * sm80::kPackBytes) {
    *reinterpret_cast<uint4*>(queries + i) = {};
  }
}

// The queries, and then the rings.
template <class T, int kDepth>
int ring_block_bytes(const DecodeShape& shape) {
  using Layout = Staged<T, kDepth>;
  require(shape.warps <= kMaxWarps && shape.stages >= 2 && shape.stages <= 4,
          "rings that the kernel can have");
  return Layout::kQueryBytes + shape.warps * shape.stages * Layout::kStageBytes;
}

}  // namespace hpc::attention::decode
