// Triangular solves, in which a thread has either a right-hand side or a row of its own.
#pragma once

#include "linalg/tile.cuh"

namespace hpc::linalg {

// Solves with the leading `count` rows of a triangle, and zeroes the rest of `x`.
// `fetch(i, row)` gives a row.
template <bool kUpper, class T, int kSize, class Fetch>
__device__ __forceinline__ void substitute(T (&x)[kSize], int count, bool unit, Fetch fetch) {
#pragma unroll
  for (int step = 0; step < kSize; ++step) {
    const int i = kUpper ? kSize - 1 - step : step;
    T row[kSize];
    fetch(i, row);
#pragma unroll
    for (int done = 0; done < step; ++done) {
      const int k = kUpper ? kSize - 1 - done : done;
      x[i] = minus_product(x[i], row[k], x[k]);
    }
    if (i >= count) {
      x[i] = T{};
    } else if (!unit) {
      x[i] = quotient(x[i], row[i]);
    }
  }
}

// Solves for one panel of a column of `sides`, given the panels before it. Summing the products
// apart is more accurate; `in_order` instead rounds as elimination does.
template <bool kUpper, int kUnroll, class T>
__device__ __forceinline__ void substitute_panel(Tile<T> triangle, int n, bool unit, int first,
                                                 Tile<T> sides, int column, bool in_order) {
  T x[kPanel];
#pragma unroll
  for (int i = 0; i < kPanel; ++i) x[i] = in_order ? sides(first + i, column) : T{};
  subtract_row_products<false, kUnroll>(x, triangle, first, kUpper ? first + kPanel : 0,
                                        kUpper ? n : first, [&](int row, auto& run) {
#pragma unroll
                                          for (int k = 0; k < Run<T>::kSize; ++k) {
                                            run[k] = sides(row + k, column);
                                          }
                                        });
  if (!in_order) {
#pragma unroll
    for (int i = 0; i < kPanel; ++i) x[i] = x[i] + sides(first + i, column);
  }
  substitute<kUpper>(x, n - first, unit,
                     [&](int i, auto& row) { triangle.read(first + i, first, row); });
#pragma unroll
  for (int i = 0; i < kPanel; ++i) sides(first + i, column) = x[i];
}

// An upper triangle must have zeros in the padding of its rows.
template <bool kUpper, int kUnroll, class T>
__device__ __forceinline__ void substitute(Tile<T> triangle, int n, bool unit, Tile<T> sides,
                                           int column) {
  const int last = (n - 1) / kPanel * kPanel;
#pragma unroll 1
  for (int done = 0; done <= last; done += kPanel) {
    substitute_panel<kUpper, kUnroll>(triangle, n, unit, kUpper ? last - done : done, sides, column,
                                      false);
  }
}

// The same by the whole team, for few right-hand sides. Each thread solves the corner for itself.
template <bool kUpper, class T>
__device__ __forceinline__ void substitute_by_rows(Team team, Tile<T> triangle, int n, bool unit,
                                                   Tile<T> sides, int column) {
  const int last = (n - 1) / kPanel * kPanel, row = team.rank;
#pragma unroll 1
  for (int done = 0; done <= last; done += kPanel) {
    const int first = kUpper ? last - done : done;
    const bool is_pending = kUpper ? row < first : row >= first + kPanel && row < n;
    T x[kPanel];
#pragma unroll
    for (int i = 0; i < kPanel; ++i) x[i] = sides(first + i, column);
    team.sync();
    if (is_pending || row == first) {
      substitute<kUpper>(x, n - first, unit,
                         [&](int i, auto& values) { triangle.read(first + i, first, values); });
    }
    if (is_pending) {
      T own[kPanel], sum{};
      triangle.read(row, first, own);
#pragma unroll
      for (int i = 0; i < kPanel; ++i) sum = minus_product(sum, own[i], x[i]);
      sides(row, column) = sides(row, column) + sum;
    } else if (row == first) {
#pragma unroll
      for (int i = 0; i < kPanel; ++i) sides(first + i, column) = x[i];
    }
    team.sync();
  }
}

}  // namespace hpc::linalg
