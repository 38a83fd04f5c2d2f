// What turns a tile's sums into values: scales, zero points and the bias, in shared memory. One
// warp loads them while the others multiply. Rows past a matrix's end repeat its last one.
#pragma once

#include "core/rows.h"
#include "device/pack.cuh"
#include "quant/eight/params.h"

namespace hpc::quant::eight {

struct Place {
  int row, column;
};

// Calls body(turn, index) for the lane's share of kCount indices.
template <int kCount, class Body>
__device__ __forceinline__ void share_in_warp(Body body) {
#pragma unroll
  for (int turn = 0; turn < ceil_div(kCount, kWarpSize); ++turn) {
    const int index = turn * kWarpSize + threadIdx.x % kWarpSize;
    if (kCount % kWarpSize == 0 || index < kCount) body(turn, index);
  }
}

__device__ __forceinline__ unsigned scale_index(const FactorLayout& layout, int row) {
  return (min(row, layout.rows - 1) >> layout.row_shift) * layout.scale_stride;
}

// Only starts the copy.
__device__ __forceinline__ void copy_scale(float* target, const float* source) {
  asm volatile("cp.async.ca.shared.global [%0], [%1], 4;" ::"r"(
                   static_cast<uint32_t>(__cvta_generic_to_shared(target))),
               "l"(source)
               : "memory");
}

__device__ __forceinline__ void await_scales() { asm volatile("cp.async.wait_all;" ::: "memory"); }

template <int kRows, int kColumns>
struct alignas(16) Terms {
  float row_scales[kRows], column_scales[kColumns], bias[kColumns];

  // For a whole warp.
  __device__ __forceinline__ void load(const Product& product, int row, int column) {
    if (product.is_stepwise()) {
      fill(row_scales, 1.0f);
      fill(column_scales, 1.0f);
    } else {
      copy_scales(row_scales, product.x, row);
      copy_scales(column_scales, product.weight, column);
    }
    const Output& output = product.output;
    if (!output.bias) {
      fill(bias, 0.0f);
    } else if (output.bias_type == Type::kBf16) {
      load_bias<bf16>(product, column);
    } else if (output.bias_type == Type::kFp16) {
      load_bias<fp16>(product, column);
    } else {
      load_bias<float>(product, column);
    }
    await_scales();
  }

 private:
  template <int kCount>
  static __device__ __forceinline__ void fill(float (&values)[kCount], float value) {
    share_in_warp<kCount>([&](int, int index) { values[index] = value; });
  }

  template <int kCount>
  static __device__ __forceinline__ void copy_scales(float (&scales)[kCount], const Factor& factor,
                                                     int first_row) {
    share_in_warp<kCount>([&](int, int index) {
      copy_scale(&scales[index], factor.scales + scale_index(factor.layout, first_row + index));
    });
  }

  template <class T>
  __device__ __forceinline__ void load_bias(const Product& product, int column) {
    T values[ceil_div(kColumns, kWarpSize)];
    share_in_warp<kColumns>([&](int turn, int index) {
      const int source = min(column + index, product.n() - 1);
      values[turn] = static_cast<const T*>(product.output.bias)[source];
    });
    share_in_warp<kColumns>([&](int turn, int index) { bias[index] = values[turn]; });
  }
};

// The sum of (x - zx)(w - zw) is that of xw, less zx * (sum of w - K * zw), less zw * (sum of x).
// The terms may wrap around, as long as the result fits.
template <int kRows, int kColumns>
struct alignas(16) ZeroTerms {
  struct alignas(8) Line {
    uint32_t zero_point, sum;
  };

  Line rows[kRows], columns[kColumns];

  // For a whole warp.
  __device__ __forceinline__ void load(const Product& product, int row, int column) {
    load_lines(rows, product.x, row, 0);
    load_lines(columns, product.weight, column, product.depth);
  }

  __device__ __forceinline__ uint32_t excess(int row, int column) const {
    const Line x = rows[row], weight = columns[column];
    return x.zero_point * weight.sum + weight.zero_point * x.sum;
  }

 private:
  template <int kCount>
  static __device__ __forceinline__ void load_lines(Line (&lines)[kCount], const Factor& factor,
                                                    int first_row, uint32_t zero_points_in_sum) {
#pragma unroll 4
    for (int index = threadIdx.x % kWarpSize; index < kCount; index += kWarpSize) {
      const int row = min(first_row + index, factor.layout.rows - 1);
      const uint32_t zero_point =
          factor.zero_points ? factor.zero_points[scale_index(factor.layout, row)] : 0;
      const uint32_t sum = factor.row_sums ? factor.row_sums[row] : 0;
      lines[index] = {zero_point, sum - zero_points_in_sum * zero_point};
    }
  }
};

// Integer sums are kept unsigned, as the tensor cores' instructions take them.
__device__ __forceinline__ float scaled(uint32_t sum, float row_scale, float column_scale,
                                        float bias) {
  return fmaf(static_cast<int>(sum) * row_scale, column_scale, bias);
}

__device__ __forceinline__ float scaled(float sum, float row_scale, float column_scale,
                                        float bias) {
  return fmaf(sum * row_scale, column_scale, bias);
}

}  // namespace hpc::quant::eight
