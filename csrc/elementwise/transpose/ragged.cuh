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

// Calls body(address, run, start, length) for this thread's share of the aligned packs that cover
// the lines. `start` is the pack's place in its run, and is negative if it begins before it.
template <class T, class Body>
__device__ __forceinline__ void for_each_pack(T* corner, int64_t stride, const Runs& runs,
                                              int lines, int width, Body&& body) {
  const int count = runs.joined ? 1 : lines, length = runs.joined ? lines * width : width;
#pragma unroll 1
  for (int task = threadIdx.x; task < count * runs.packs; task += blockDim.x) {
    const int run = __umulhi(task, runs.packs_reciprocal);
    T* first = corner + run * stride;
    const int start = (task - run * runs.packs) * kPackSize<T> - past_boundary(first);
    if (start < length) body(first + start, run, start, length);
  }
}

// kWraps says how far a run of the target goes: down one column (0), on from its foot to the head
// of the next (1), or on to the next matrix as well (2).
template <class T, int kWraps>
__global__ void __launch_bounds__(kTileThreads)
    transpose_ragged(const __grid_constant__ TransposePlan plan, void* target, const void* source) {
  constexpr int kSize = kPackSize<T>, kBytes = sizeof(T);
  extern __shared__ uint4 staged[];
  // Neighbouring lanes gather a whole number of packs apart, often a multiple of the 128 bytes that
  // the banks span. So each 128 bytes keep their packs in an order of their own.
  const auto staged_at = [&](unsigned byte) {
    return at_offset<T>(staged, byte ^ (byte >> plan.swizzle_shift & 0x70));
  };
  const Tile<T> tile(plan, target, source);
  // A pack that straddles two tiles is written whole by the lower one, from rows above its own.
  const int above = tile.is_top ? 0 : plan.rows_above;
  const T* corner = tile.source - above * plan.source_row_stride;
  const int origin = past_boundary(corner), pitch = plan.pitch * kBytes;
  await_prior_kernels();

  for_each_pack(corner, plan.source_row_stride, plan.source_runs, above + tile.batches * tile.rows,
                tile.columns, [&](const T* address, int row, int start, int) {
                  T* place = staged_at(row * pitch + (origin + start) * kBytes);
                  __pipeline_memcpy_async(place, address, sizeof(uint4));
                });
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  const int column_jump = kBytes - plan.tile_rows * pitch;
  const int matrix_jump = (plan.tile_rows - 1) * pitch;
  const auto write = [&](T* address, int column, int start, int length) {
    const int first = (origin + column) * kBytes + (above + start) * pitch;
    const auto element = [&](int i) {
      unsigned byte = first + i * pitch;
      if (kWraps > 0) byte += __umulhi(start + i, plan.rows_reciprocal) * column_jump;
      if (kWraps > 1) byte += __umulhi(start + i, plan.area_reciprocal) * matrix_jump;
      return *staged_at(byte);
    };
    const bool straddles = start + kSize > length;
    if (start >= -above && !straddles) {
      Pack<uint32_t> pack;
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        pack.words[i] = kBytes == 4 ? element(i) : element(2 * i) | element(2 * i + 1) << 16;
      }
      // The compiler would split a plain store here into four.
      __stwb(reinterpret_cast<uint4*>(address), bits_as<uint4>(pack));
    } else if (!straddles || tile.is_bottom) {
#pragma unroll 1
      for (int i = max(0, -above - start); i < min(kSize, length - start); ++i) {
        address[i] = element(i);
      }
    }
  };
  for_each_pack(tile.target, plan.target_stride, plan.target_runs, tile.batches * tile.columns,
                tile.rows, write);
}

}  // namespace hpc::elementwise
