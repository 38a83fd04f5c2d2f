// The transpose for any size and alignment, with 16-byte accesses to global memory.
//
// The aligned packs that cover the tile's rows go to shared memory as they are. Its pitch equals
// the source's stride modulo a pack, so an element's place there is still linear in row and column.
// Each aligned pack of the target is then gathered from there. A tile may be long and narrow, or
// hold many small matrices.
#pragma once

#include <cuda_pipeline.h>

#include "elementwise/transpose/tile.cuh"

namespace hpc::elementwise {

template <class T>
__device__ __forceinline__ int past_boundary(const T* address) {
  return reinterpret_cast<uintptr_t>(address) / sizeof(T) % kPackSize<T>;
}

// Neighbouring lanes gather a whole number of packs apart, often a multiple of the 128 bytes that
// the banks span. So each 128 bytes keep their packs in an order of their own.
template <class T>
__device__ __forceinline__ T* staged_at(void* staged, unsigned index) {
  const unsigned byte = index * sizeof(T);
  return at_offset<T>(staged, byte ^ ((byte >> 3 ^ byte >> 6) & 0x70));
}

// Calls body(address, run, start, length) for this thread's share of the aligned packs that cover
// the lines. `start` is the pack's place in its run, and is negative if it begins before it.
template <class T, class Body>
__device__ __forceinline__ void for_each_pack(T* corner, int64_t stride, const Runs& runs,
                                              int lines, int width, Body&& body) {
  const int count = runs.joined ? 1 : lines, length = runs.joined ? lines * width : width;
#pragma unroll 2
  for (int task = threadIdx.x; task < count * runs.packs; task += kTileThreads) {
    const int run = __umulhi(task, runs.packs_reciprocal);
    T* first = corner + run * stride;
    const int start = (task - run * runs.packs) * kPackSize<T> - past_boundary(first);
    if (start < length) body(first + start, run, start, length);
  }
}

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    transpose_ragged(const __grid_constant__ TransposePlan plan, void* target, const void* source) {
  constexpr int kSize = kPackSize<T>;
  extern __shared__ uint4 staged[];
  const Tile<T> tile(plan, target, source);
  const int origin = past_boundary(tile.source);
  await_prior_kernels();

  for_each_pack(tile.source, plan.source_row_stride, plan.source_runs, tile.batches * tile.rows,
                tile.columns, [&](const T* address, int row, int start, int) {
                  T* place = staged_at<T>(staged, origin + row * plan.pitch + start);
                  __pipeline_memcpy_async(place, address, sizeof(uint4));
                });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  // A joined run goes on from the foot of a column to the head of the next, and to the next matrix.
  const int column_jump = 1 - plan.tile_rows * plan.pitch;
  const int matrix_jump = (plan.tile_rows - 1) * plan.tile_columns;
  const auto write = [&](T* address, int column, int start, int length) {
    const auto is_inside = [&](unsigned place) { return place < static_cast<unsigned>(length); };
    Elements<T, kSize> pack;
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      const unsigned place = start + i;
      const unsigned index = origin + column + place * plan.pitch +
                             __umulhi(place, plan.rows_reciprocal) * column_jump +
                             __umulhi(place, plan.area_reciprocal) * matrix_jump;
      pack.values[i] = is_inside(place) ? *staged_at<T>(staged, index) : 0;
    }
    if (start >= 0 && start + kSize <= length) {
      *reinterpret_cast<uint4*>(address) = bits_as<uint4>(pack);
      return;
    }
#pragma unroll
    for (int i = 0; i < kSize; ++i) {
      if (is_inside(start + i)) address[i] = pack.values[i];
    }
  };
  for_each_pack(tile.target, plan.target_stride, plan.target_runs, tile.batches * tile.columns,
                tile.rows, write);
}

}  // namespace hpc::elementwise
