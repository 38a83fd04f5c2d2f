// A lane's scales, zero points and bias. Places past the weight's edges repeat the last ones.
#pragma once

#include <cutlass/fast_math.h>

#include "gemm/thin/output.cuh"
#include "quant/weights/params.h"

namespace hpc::quant::weights {

// Of a lane's upper and lower row, at one depth.
struct Terms {
  float scales[2];
  int zeros[2];
};

// Where both rows' terms begin.
struct TermRows {
  int starts[2];
};

class TermTable {
 public:
  explicit TermTable(const Product& product)
      : scales_(product.scales),
        zeros_(product.zero_points),
        block_rows_(product.shape.block_rows),
        block_depth_(product.shape.block_depth),
        across_(ceil_div<int64_t>(product.shape.size.k, product.shape.block_depth)),
        last_row_(product.shape.size.n - 1),
        last_k_(product.shape.size.k - 1),
        is_fine_(across_ > 1 && product.shape.block_depth % kUnitDepth) {}

  // Whether the runs of a unit may differ in their terms.
  __host__ __device__ bool is_fine() const { return is_fine_; }

  __device__ __forceinline__ TermRows rows(int upper) const {
    return {{start(upper), start(upper + 8)}};
  }

  __device__ __forceinline__ Terms load(const TermRows& rows, unsigned k, int middle) const {
    Terms terms{.zeros = {middle, middle}};
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = rows.starts[row] + block(k);
      asm volatile(
          "{ .reg .pred p; setp.ne.b64 p, %4, 0; ld.global.L2::128B.f32 %0, [%2];\n"
          "@p ld.global.s8 %1, [%3]; }"
          : "=f"(terms.scales[row]), "+r"(terms.zeros[row])
          : "l"(scales_ + index), "l"(zeros_ + index), "l"(zeros_));
    }
    return terms;
  }

  __device__ __forceinline__ void prefetch(const TermRows& rows, unsigned k) const {
#pragma unroll
    for (int start : rows.starts) {
      thin::prefetch_to_l2(scales_ + start + block(k));
      if (zeros_) thin::prefetch_to_l2(zeros_ + start + block(k));
    }
  }

 private:
  __device__ __forceinline__ int start(int row) const {
    return block_rows_.div(min(row, last_row_)) * across_;
  }

  __device__ __forceinline__ int block(unsigned k) const {
    return block_depth_.div(min(k, static_cast<unsigned>(last_k_)));
  }

  const float* scales_;
  const int8_t* zeros_;
  cutlass::FastDivmod block_rows_, block_depth_;
  int across_, last_row_, last_k_;
  bool is_fine_;
};

// Starts a lane's sums, laid out as the tensor cores have them, at the bias or else at zero.
template <int kCount>
__device__ __forceinline__ void start_sums(float (&sums)[kCount], const Product& product, int upper,
                                           bool takes_bias) {
  const Output& output = product.output;
  float bias[2] = {};
  if (output.bias && takes_bias) {
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const int index = min(upper + 8 * row, product.shape.size.n - 1);
      const auto as = [&]<class T>(T) -> float {
        return static_cast<const T*>(output.bias)[index];
      };
      bias[row] = output.bias_type == Type::kBf16   ? as(bf16{})
                  : output.bias_type == Type::kFp16 ? as(fp16{})
                                                    : as(0.0f);
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) sums[i] = bias[i / 2 % 2];
}

}  // namespace hpc::quant::weights
