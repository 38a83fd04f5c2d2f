// Batched a @ b.T on Hopper with an fp32 output and a fused epilogue.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "tile/params.h"

namespace hpc::sm90 {

// A batch of matrices with any strides, in elements. `data` is null for an absent tensor.
struct Strided {
  const void* data;
  int64_t batch_stride, row_stride, column_stride;
};

struct WideFactor {
  Strided values;  // [rows, K]
  bool k_major;
  bool gathered;  // Whether threads must fetch it, because the copy engine cannot. For fp32 alone.

  Matrices matrices() const {
    return {values.data,
            {k_major ? values.row_stride : values.column_stride, values.batch_stride, k_major}};
  }
};

// out = activation(kept = alpha * sum + bias + beta * residual). All but `out` may be absent.
struct WideEpilogue {
  float* out;  // Dense, as `kept` and `bias` are.
  float* kept;
  const float* bias;
  Strided residual;  // May be `out` itself.
  float alpha, beta;
  Activation activation;
};

// In the order of `Method` in hpc_ops/gemm/routes/wide/tilings.py.
enum class WideMethod : int { kBf16, kFp16, kSplit, kTf32 };

struct WideParams {
  WideFactor a, b;
  WideEpilogue epilogue;
  float* partials;  // The workspace of `SplitSums`.
  WideMethod method;
  bool swapped;      // Whether the output is the transpose of a @ b.T.
  ProductSize size;  // Of a @ b.T. No side is zero.
  Tiling tiling;
};

// Each is compiled in a file of its own.
template <WideMethod kMethod>
void wide_product(const Context& context, const WideParams& params);

}  // namespace hpc::sm90
