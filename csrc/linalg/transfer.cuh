// Moves a matrix of any strides between global memory and a team's tile.
#pragma once

#include "device/math.cuh"
#include "linalg/job.cuh"
#include "linalg/tile.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::linalg {

// Starts copying the rows of `source`, with neighbouring threads along a row, kWidth elements each.
template <int kWidth, class T>
__device__ __forceinline__ void copy_rows(Team team, Matrix<const T> source, Part part, T* target,
                                          int row_pitch, int column_pitch) {
  const int across = source.columns / kWidth;
  const int together = thread_quotient(team.size, across);
  int row = thread_quotient(team.rank, across);
  const int column = (team.rank - row * across) * kWidth;
  if (row >= together) return;
  const int begin = part == Part::kLower ? column : 0;
  const int end = part == Part::kUpper ? column + kWidth : source.rows;
  const T* from = source.data + row * source.row_stride + column * source.column_stride;
  uint32_t to = sm80::shared_address(target + row * row_pitch + column * column_pitch);
#pragma unroll 2
  for (; row < end; row += together) {
    if (row >= begin) {
      if constexpr (kWidth > 1) {
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(from) : "memory");
      } else {
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(from),
                     "n"(sizeof(T))
                     : "memory");
      }
    }
    from += together * source.row_stride;
    to += together * row_pitch * sizeof(T);
  }
}

// The team has a thread for each row and each column. Follow it with await_loads().
template <class T>
__device__ __forceinline__ void start_load(Team team, Matrix<const T> source, Part part,
                                           Tile<T> tile) {
  if (source.has_runs())
    return copy_rows<Run<T>::kSize>(team, source, part, tile.data, tile.pitch, 1);
  const bool turns = source.row_stride < source.column_stride;
  if (turns && part != Part::kWhole) part = part == Part::kLower ? Part::kUpper : Part::kLower;
  copy_rows<1>(team, turns ? source.transposed() : source, part, tile.data, turns ? 1 : tile.pitch,
               turns ? tile.pitch : 1);
}

__device__ __forceinline__ void await_loads(Team team) {
  sm80::close_copy_group();
  sm80::await_copy_groups<0>();
  team.sync();
}

// With kLowerOnly, zeros go above the diagonal.
template <bool kLowerOnly, class T>
__device__ __forceinline__ void store(Team team, Tile<T> tile, Matrix<T> target) {
  const int rank = team.rank;
  if (target.row_stride != 1) {
    if (rank >= target.columns) return;
    T* to = target.data + rank;
#pragma unroll 4
    for (int row = 0; row < target.rows; ++row, to += target.row_stride) {
      *to = kLowerOnly && rank > row ? T{} : tile(row, rank);
    }
  } else if (rank < target.rows) {
    T* to = target.data + rank;
#pragma unroll 2
    for (int first = 0; first < target.columns; first += Run<T>::kSize) {
      T run[Run<T>::kSize];
      tile.read(rank, first, run);
#pragma unroll
      for (int j = 0; j < Run<T>::kSize; ++j, to += target.column_stride) {
        if (first + j < target.columns) *to = kLowerOnly && first + j > rank ? T{} : run[j];
      }
    }
  }
}

}  // namespace hpc::linalg
