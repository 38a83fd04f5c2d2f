// Cholesky factorisation inside a kernel. It needs only tile.cuh and scalar.cuh, and no host code.
//
//   __shared__ alignas(16) float data[64 * 68];
//   const Tile<float> tile{data, 68};
//   ... fill tile(row, column) for column <= row, and __syncthreads() ...
//   const int info = cholesky(Team{int(blockDim.x), int(threadIdx.x)}, tile, 64);
#pragma once

#include "linalg/tile.cuh"

namespace hpc::linalg {

__device__ __forceinline__ double root_and_reciprocal(double square, double& reciprocal) {
  const double root = sqrt(square);
  reciprocal = 1 / root;
  return root;
}

// A step of Newton's method for each, which has none of the branches of sqrtf and of division.
__device__ __forceinline__ float root_and_reciprocal(float square, float& reciprocal) {
  const float guess = rsqrtf(square), rough = square * guess;
  const float root = fmaf(fmaf(-rough, rough, square), 0.5f * guess, rough);
  const bool is_infinite = guess == 0;
  reciprocal = is_infinite ? 0 : fmaf(fmaf(-root, guess, 1), guess, guess);
  return is_infinite ? square : root;
}

// Factors the first `count` rows of a thread's own lower triangle, and gives the reciprocals of the
// factor's diagonal. Returns the order of the first minor that is not positive definite, or 0.
template <class T, int kSize>
__device__ __forceinline__ int cholesky(T (&a)[kSize][kSize], Real<T> (&reciprocals)[kSize],
                                        int count) {
  int info = 0;
#pragma unroll
  for (int j = 0; j < kSize; ++j) {
    const Real<T> square = j < count ? real_part(a[j][j]) : 1;
    if (info == 0 && !(square > 0)) info = j + 1;
    a[j][j] = T{root_and_reciprocal(square, reciprocals[j])};
#pragma unroll
    for (int i = j + 1; i < kSize; ++i) {
      a[i][j] = a[i][j] * reciprocals[j];
#pragma unroll
      for (int k = j + 1; k <= i; ++k) {
        a[i][k] = minus_product(a[i][k], conjugate(a[k][j]), a[i][j]);
      }
    }
  }
  return info;
}

// Replaces the lower triangle of an n x n tile by its factor. The upper one is ignored, and may be
// overwritten. Every thread of the team, which has at least n, calls this once the tile is visible
// to all; on return so is the factor. All get LAPACK's `info`.
template <class T>
__device__ __forceinline__ int cholesky(Team team, Tile<T> tile, int n) {
  const int row = team.rank;
  int info = 0;
#pragma unroll 1
  for (int first = 0; first < n; first += kPanel) {
    const bool has_row = row >= first && row < n;
    T own[kPanel] = {};
    if (has_row) {
      T sums[kPanel] = {};
      subtract_row_products<true>(sums, tile, first, 0, first,
                                  [&](int column, auto& run) { tile.read(row, column, run); });
      tile.read(row, first, own);
#pragma unroll
      for (int j = 0; j < kPanel; ++j) own[j] = own[j] + sums[j];
      if (first > 0 && row < first + kPanel) tile.write(row, first, own);
    }
    team.sync();

    // Each thread factors the corner for itself, which is quicker than passing columns round.
    T corner[kPanel][kPanel];
#pragma unroll
    for (int i = 0; i < kPanel; ++i) tile.read(first + i, first, corner[i]);
    team.sync();
    Real<T> reciprocals[kPanel];
    const int failed = cholesky(corner, reciprocals, n - first);
    if (info == 0 && failed != 0) info = first + failed;
#pragma unroll
    for (int j = 0; j < kPanel; ++j) {
      own[j] = row == first + j ? corner[j][j] : own[j] * reciprocals[j];
#pragma unroll
      for (int k = j + 1; k < kPanel; ++k) {
        own[k] = minus_product(own[k], conjugate(corner[k][j]), own[j]);
      }
    }
    if (has_row) tile.write(row, first, own);
    team.sync();
  }
  return info;
}

}  // namespace hpc::linalg
