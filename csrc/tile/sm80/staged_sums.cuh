// A tile's fp32 sums in shared memory, between the tensor cores' layout and the output's.
//
// Each row is rotated by the distance of its first output from an aligned quad. Aligned quads here
// are then aligned in the output at any width, but for a row's first, which holds both of its ends.
#pragma once

#include "tile/sm80/mma.cuh"
#include "tile/sm80/task.h"

namespace hpc::sm80 {

template <class S>
class StagedSums {
  static constexpr int kParts = S::kCut.warps_k;

 public:
  __device__ __forceinline__ StagedSums(const TileTask& task, char* memory)
      : sums_(reinterpret_cast<float*>(memory)), stride_(task.output.stride) {
    const bool is_fp32 = sizeof(typename S::Element) == 4 || task.output.is_fp32;
    const unsigned address = reinterpret_cast<uintptr_t>(task.output.out);
    corner_ = (is_fp32 ? address / 4 : address / 2) + task.row * stride_ + task.column;
    const int lane = threadIdx.x % kWarpSize, row = S::warp_row() + lane / 4;
    line_ = S::warp_part() * S::kPartFloats + row * S::kLineFloats;
    column_ = S::warp_column() + lane % 4 * 2 + rotation(row);
    if constexpr (!S::kIsLarge) {
      compute_now(line_);
      compute_now(column_);
    }
  }

  // The same for rows that lie four apart.
  __device__ __forceinline__ int rotation(int row) const {
    return (corner_ + row * stride_) % kQuad;
  }

  __device__ __forceinline__ void write(const WarpProduct<S>& product) {
    product.for_each_sum([&](int rows, int columns, float sum) {
      const bool may_wrap = columns >= S::kWarpColumns - 8;
      const int place = may_wrap ? (column_ + columns) & (S::kColumns - 1) : column_ + columns;
      sums_[line_ + rows * S::kLineFloats + place] = sum;
      is_finite_ &= isfinite(sum);
    });
  }

  // For all threads, between writing and reading.
  __device__ __forceinline__ void settle(const TileTask& task) const {
    if constexpr (std::is_same_v<typename S::Type, float>) {
      if (__syncthreads_and(is_finite_)) return;
      repair(task);
    }
    __syncthreads();
  }

  // Summed over the warps along K.
  __device__ __forceinline__ float4 quad(int row, int index) const {
    const auto* first = reinterpret_cast<const float4*>(sums_ + row * S::kLineFloats) + index;
    return sum_quads<kParts>([&](int part) { return first[part * S::kPartFloats / kQuad]; });
  }

  // In pairs, which is quicker and more accurate than in sequence.
  template <int kCount, class Term>
  static __device__ __forceinline__ float4 sum_quads(Term term, int first = 0) {
    if constexpr (kCount == 1) {
      return term(first);
    } else {
      const float4 a = sum_quads<kCount / 2>(term, first);
      const float4 b = sum_quads<kCount / 2>(term, first + kCount / 2);
      return {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
    }
  }

 private:
  // Replaces the sums that the split product could not give: see tile/fp32_split.cuh.
  __device__ __forceinline__ void repair(const TileTask& task) const {
    const int lane = threadIdx.x % kWarpSize;
#pragma unroll 1
    for (int fragment = S::warp(); fragment < S::kRows * S::kColumns / 128; fragment += S::kWarps) {
      const int row = fragment / (S::kColumns / 8) * 16, column = fragment % (S::kColumns / 8) * 8;
      float* places[4];
      float totals[4] = {};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int line = row + lane / 4 + j / 2 * 8;
        const int place = (column + lane % 4 * 2 + j % 2 + rotation(line)) & (S::kColumns - 1);
        places[j] = sums_ + line * S::kLineFloats + place;
#pragma unroll 1
        for (int part = 0; part < kParts; ++part) totals[j] += places[j][part * S::kPartFloats];
      }
      const float4 exact =
          mended({totals[0], totals[1], totals[2], totals[3]}, strided(task.a), strided(task.b),
                 task.row + row, task.column + column, task.first_k, task.first_k + task.depth);
      const float exact_sums[] = {exact.x, exact.y, exact.z, exact.w};
#pragma unroll
      for (int j = 0; j < 4; ++j) {
#pragma unroll 1
        for (int part = 0; part < kParts && !isfinite(totals[j]); ++part) {
          places[j][part * S::kPartFloats] = part ? 0 : exact_sums[j];
        }
      }
    }
  }

  static __device__ __forceinline__ StridedFactor strided(const Factor& factor) {
    return {static_cast<const float*>(factor.data), factor.k_major ? factor.stride : 1,
            factor.k_major ? 1 : factor.stride, factor.rows};
  }

  float* sums_;
  unsigned stride_, corner_;  // Only their low bits matter.
  int line_, column_;         // Of the thread's first sum.
  bool is_finite_ = true;
};

}  // namespace hpc::sm80
