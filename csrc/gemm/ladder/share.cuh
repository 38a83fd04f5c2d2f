// A block's share of the product: the factors' rows that it reads, and the epilogue of its sums.
#pragma once

#include "core/rows.h"
#include "device/activation.cuh"
#include "device/pack.cuh"
#include "gemm/ladder/ladder.h"

namespace hpc::ladder {

// A factor from some row on. Its columns run along K.
template <class T>
struct Factor {
  const T* data;
  int64_t row_stride, k_stride;
  int rows, depth;

  // Whether neighbours in memory are neighbours along K.
  __device__ bool is_k_major() const { return k_stride == 1 || row_stride != 1; }
  __device__ const T* address(int row, int k) const {
    return data + row * row_stride + k * k_stride;
  }
  __device__ float operator()(int row, int k) const { return static_cast<float>(*address(row, k)); }
  __device__ float or_zero(int row, int k) const {
    return row < rows && k < depth ? (*this)(row, k) : 0.0f;
  }
};

// Rows and columns count from the share's corner.
template <class T>
struct Share {
  const Params& params;
  int batch, first_row, first_column;
  Factor<T> a, b;

  static __device__ Share of_block(const Params& params, int rows, int columns) {
    const ProductSize& size = params.size;
    const int down = ceil_div(size.m, rows), across = ceil_div(size.n, columns);
    const int batch = blockIdx.x / across / down;
    const int row = blockIdx.x / across % down * rows, column = blockIdx.x % across * columns;
    const auto factor = [&](const Strided& source, int first, int count) {
      return Factor<T>{address(source, batch, first, 0), source.row_stride, source.column_stride,
                       count - first, size.k};
    };
    return {params,
            batch,
            row,
            column,
            factor(params.a, row, size.m),
            factor(params.b, column, size.n)};
  }

  __device__ int depth() const { return params.size.k; }
  __device__ bool has(int row, int column) const { return row < a.rows && column < b.rows; }

  __device__ __forceinline__ void write(int row, int column, float sum) const {
    if (!has(row, column)) return;
    if (sizeof(T) == 4 && !isfinite(sum)) sum = plain_sum(a, b, row, column);
    row += first_row;
    column += first_column;
    const auto addend = [&](const Strided& source) {
      return source.data ? static_cast<float>(*address(source, batch, row, column)) : 0.0f;
    };
    const T total = static_cast<T>(
        fmaf(params.beta, addend(params.residual), fmaf(params.alpha, sum, addend(params.bias))));
    const int64_t offset = (int64_t{batch} * params.size.m + row) * params.size.n + column;
    if (params.kept) static_cast<T*>(params.kept)[offset] = total;
    with_activation(params.activation, [&]<Activation kKind>() {
      static_cast<T*>(params.out)[offset] = static_cast<T>(activate<kKind, T>(total));
    });
  }

 private:
  // The ways to keep an fp32 sum accurate turn inf into NaN, and split values overflow early.
  static __device__ __noinline__ float plain_sum(Factor<T> a, Factor<T> b, int row, int column) {
    double sum = 0;
#pragma unroll 1
    for (int k = 0; k < a.depth && !isnan(sum); ++k) sum += double{a(row, k)} * b(column, k);
    return static_cast<float>(sum);
  }

  static __device__ const T* address(const Strided& source, int batch, int row, int column) {
    return static_cast<const T*>(source.data) + batch * source.batch_stride +
           row * source.row_stride + column * source.column_stride;
  }
};

}  // namespace hpc::ladder
