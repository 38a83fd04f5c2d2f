// LU factorisation with partial pivoting.
#pragma once

#include <cstdint>

#include "device/pack.cuh"
#include "linalg/substitution.cuh"

namespace hpc::linalg {

template <class T>
__device__ __forceinline__ void exchange(T& a, T& b, bool wanted = true) {
  const T first = a, second = b;
  a = wanted ? second : first;
  b = wanted ? first : second;
}

// Clears element j of a row with the pivot's row, and leaves the multiplier in its place.
template <class T, int kSize>
__device__ __forceinline__ void eliminate(T (&row)[kSize], const T (&pivot_row)[kSize], int j) {
  row[j] = quotient(row[j], magnitude(pivot_row[j]) == 0 ? T{1} : pivot_row[j]);
#pragma unroll
  for (int k = 0; k < kSize; ++k) {
    if (k > j) row[k] = minus_product(row[k], row[j], pivot_row[k]);
  }
}

// Factors a thread's own n x n matrix. Pivots count from 0. Returns LAPACK's `info`.
template <class T, int kSize>
__device__ __forceinline__ int lu(T (&a)[kSize][kSize], int n, bool pivoting,
                                  int (&pivots)[kSize]) {
  int info = 0;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    pivots[j] = j;
    Real<T> largest = magnitude(a[j][j]);
#pragma unroll
    for (int i = j + 1; i < kSize; ++i) {
      if (pivoting && i < n && magnitude(a[i][j]) > largest) {
        largest = magnitude(a[i][j]);
        pivots[j] = i;
      }
    }
    if (info == 0 && j < n && largest == 0) info = j + 1;
#pragma unroll
    for (int i = j + 1; i < kSize; ++i) {
#pragma unroll
      for (int k = 0; k < kSize; ++k) exchange(a[j][k], a[i][k], pivots[j] == i);
    }
#pragma unroll
    for (int i = j + 1; i < kSize; ++i) {
      if (i < n) eliminate(a[i], a[j], j);
    }
  }
  return info;
}

constexpr int kMostWarps = 4;

// The first rank with the largest value among the threads that compete. NaN is the largest.
template <class T>
__device__ __forceinline__ int find_pivot(Team team, T value, bool competes) {
  using Key = std::conditional_t<sizeof(Real<T>) == 8, unsigned long long, unsigned>;
  const Key key = competes ? (bits_as<Key>(magnitude(value)) << 1 | 1) : 0;
  Key largest = key;
  if (team.size < kWarpSize) {
#pragma unroll
    for (int apart = 1; apart < 8; apart *= 2) {
      largest = max(largest, __shfl_xor_sync(kFullWarp, largest, apart));
    }
    if (team.size > 8) largest = max(largest, __shfl_xor_sync(kFullWarp, largest, 8));
  } else if constexpr (sizeof(Key) == 4) {
    largest = __reduce_max_sync(kFullWarp, key);
  } else {
    const unsigned high = __reduce_max_sync(kFullWarp, unsigned(key >> 32));
    const unsigned low = __reduce_max_sync(kFullWarp, key >> 32 == high ? unsigned(key) : 0u);
    largest = Key{high} << 32 | low;
  }
  const unsigned winners = __ballot_sync(kFullWarp, key == largest);
  if (team.size <= kWarpSize) {
    __syncwarp();
    return __ffs(winners >> (threadIdx.x % kWarpSize - team.rank)) - 1;
  }

  __shared__ Key keys[kMostWarps];
  __shared__ int ranks[kMostWarps];
  if (team.rank % kWarpSize == 0) {
    keys[team.rank / kWarpSize] = largest;
    ranks[team.rank / kWarpSize] = team.rank + __ffs(winners) - 1;
  }
  __syncthreads();
  largest = keys[0];
  int rank = ranks[0];
#pragma unroll
  for (int warp = 1; warp < kMostWarps; ++warp) {
    const Key rival = keys[warp];
    const int rival_rank = ranks[warp];
    if (warp * kWarpSize < team.size && rival > largest) largest = rival, rank = rival_rank;
  }
  return rank;
}

// Crout's order, by panels: a thread first has a row of the panel of L, and then a column of the
// panel of U. The team has a thread for each row and each column. Pivots count from 0, and go to
// shared memory. All threads get LAPACK's `info`, and on return see the factors.
template <class T>
__device__ __forceinline__ int lu(Team team, Tile<T> tile, int rows, int columns, bool pivoting,
                                  int* pivots) {
  const int steps = min(rows, columns), rank = team.rank;
  // Rounding as plain elimination does, equal rows cancel exactly and are reported as singular.
  // Long sums are more accurate when kept apart.
  const bool in_order = team.size <= kWarpSize;
  int info = 0;
#pragma unroll 1
  for (int first = 0; first < steps; first += kPanel) {
    T own[kPanel] = {};
    const bool has_row = rank >= first && rank < rows;
    if (has_row) {
      if (in_order) tile.read(rank, first, own);
#pragma unroll 1
      for (int done = 0; done < first; done += Run<T>::kSize) {
        T multipliers[Run<T>::kSize];
        tile.read(rank, done, multipliers);
#pragma unroll
        for (int k = 0; k < Run<T>::kSize; ++k) {
          T above[kPanel];
          tile.read(done + k, first, above);
#pragma unroll
          for (int j = 0; j < kPanel; ++j) own[j] = minus_product(own[j], multipliers[k], above[j]);
        }
      }
      if (!in_order) {
        T given[kPanel];
        tile.read(rank, first, given);
#pragma unroll
        for (int j = 0; j < kPanel; ++j) own[j] = own[j] + given[j];
      }
    }

#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      const int step = first + j;
      if (step >= steps) continue;
      const int chosen = pivoting ? find_pivot(team, own[j], has_row && rank >= step) : step;
      // The two rows change places through the tile, where the pivot's is then final.
      const bool is_pivot = rank == chosen;
      if (is_pivot || rank == step) tile.write(is_pivot ? step : chosen, first, own);
      if (is_pivot) pivots[step] = rank;
      team.sync();
      T pivot_row[kPanel];
      tile.read(step, first, pivot_row);
      if (is_pivot) tile.read(rank, first, own);
      if (info == 0 && magnitude(pivot_row[j]) == 0) info = step + 1;
      if (has_row && rank > step) eliminate(own, pivot_row, j);
    }
    if (has_row && rank >= min(first + kPanel, steps)) tile.write(rank, first, own);

    const bool is_right = rank >= first + kPanel && rank < columns;
    if (pivoting && (rank < first || is_right)) {
      int chosen[kPanel];
      Tile<int>{pivots}.read(0, first, chosen);
#pragma unroll
      for (int j = 0; j < kPanel; ++j) {
        if (first + j < steps) exchange(tile(first + j, rank), tile(chosen[j], rank));
      }
    }
    team.sync();
    if (is_right) substitute_panel<false, 1>(tile, steps, true, first, tile, rank, in_order);
    team.sync();
  }
  return info;
}

}  // namespace hpc::linalg
