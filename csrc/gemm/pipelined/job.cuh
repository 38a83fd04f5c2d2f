// Gives each block of the grid one tile of a batch of products, and one range of K.
#pragma once

#include <cutlass/fast_math.h>

#include <bit>

#include "gemm/pipelined/pipelined.h"
#include "gemm/thin/part_sum.h"
#include "tile/sm80/shape.cuh"
#include "tile/sm80/task.h"

namespace hpc::sm80 {

template <class S>
class ProductJob {
  using E = typename S::Element;

 public:
  explicit ProductJob(const PipelinedParams& params)
      : a_(params.a), b_(params.b), size_(params.output.size), split_(params.split) {
    const int rows = ceil_div(size_.m, S::kRows), columns = ceil_div(size_.n, S::kColumns);
    const int band = std::min(kBandRows, rows);
    last_band_ = (rows - 1) / band;
    band_rows_ = band;
    last_band_rows_ = rows - last_band_ * band;
    per_band_ = band * columns;
    per_matrix_ = rows * columns;
    batch_ = size_.batch;
    cluster_shift_ = std::countr_zero<unsigned>(split_.cluster);

    const thin::Output& output = params.output;
    if (split_.parts > 1) {
      output_ = {params.partials, kQuad * ceil_div(size_.n, kQuad), true};
    } else {
      const auto addend = [](const thin::Strided& tensor) {
        return Addend{tensor.data, tensor.strides.row, tensor.strides.column};
      };
      output_ = {output.out,          size_.n,
                 output.is_fp32,      output.kept,
                 addend(output.bias), addend(output.residual),
                 output.alpha,        output.beta,
                 output.activation};
    }
    const int out_bytes = output_.is_fp32 ? sizeof(float) : sizeof(E);
    matrix_bytes_ = size_.m * output_.stride * out_bytes;
    residual_bytes_ = output_.residual.data ? output.residual.strides.batch * out_bytes : 0;
    kept_bytes_ = output_.kept ? matrix_bytes_ : 0;
  }

  int64_t blocks() const {
    return int64_t{per_matrix_.divisor} * size_.batch * split_.parts * split_.cluster;
  }

  __host__ __device__ int cluster() const { return split_.cluster; }

  // Neighbouring clusters share their range of K, and walk a band of rows column by column, so that
  // they share their operands in L2.
  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    int in_matrix, in_band, row, batch;
    const int matrix = per_matrix_.divmod(in_matrix, blockIdx.x >> cluster_shift_);
    const int part = batch_.divmod(batch, matrix);
    const int band = per_band_.divmod(in_band, in_matrix);
    const int column = (band == last_band_ ? last_band_rows_ : band_rows_).divmod(row, in_band);
    const int range = (part << cluster_shift_) + (blockIdx.x & (split_.cluster - 1));
    const int first_k = min(int64_t{range} * split_.depth, int64_t{size_.k});

    TileOutput output = output_;
    output.out = static_cast<char*>(output.out) + matrix * matrix_bytes_;
    output.kept = static_cast<char*>(output.kept) + batch * kept_bytes_;
    output.residual.data = static_cast<const char*>(output.residual.data) + batch * residual_bytes_;
    body(TileTask{factor(a_, batch, size_.m), factor(b_, batch, size_.n), output,
                  (band * kBandRows + row) * S::kRows, column * S::kColumns, first_k,
                  min(split_.depth, size_.k - first_k)});
  }

 private:
  static constexpr int kBandRows = 16;

  static __device__ __forceinline__ Factor factor(const Matrices& matrices, int batch, int rows) {
    const MatrixLayout& layout = matrices.layout;
    return {static_cast<const E*>(matrices.data) + batch * layout.batch_stride, layout.stride, rows,
            layout.row_major};
  }

  Matrices a_, b_;
  ProductSize size_;
  Split split_;
  TileOutput output_;
  int64_t matrix_bytes_, residual_bytes_, kept_bytes_;
  cutlass::FastDivmod per_matrix_, batch_, per_band_, band_rows_, last_band_rows_;
  int last_band_, cluster_shift_;
};

}  // namespace hpc::sm80
