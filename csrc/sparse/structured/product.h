// out = activation(alpha * x @ weight.T + bias + beta * residual), with a compressed weight. Its
// rows are the output's channels, and those of x are called tokens.
#pragma once

#include "core/context.h"
#include "core/rows.h"
#include "gemm/thin/params.h"
#include "quant/output.h"
#include "sparse/structured/layout.h"

namespace hpc::sparse24 {

using quant::Type;

// A float for each matrix and channel, or `constant` if `data` is null.
struct Term {
  const void* data;
  Type type;
  int64_t batch_stride, stride;
  float constant;
};

struct Product {
  Matrices x;  // Row-major, in aligned packs. Its strides and `size.k` count 4-byte words.
  const char *values, *metadata;
  const void* residual;  // Laid out as `out`, or null.
  void* out;             // Dense, and aligned to 16 bytes.
  Term alpha, bias, beta;
  ProductSize size;
  bool has_many_weights;
  Type type, out_type;
  Activation activation;
  float threshold, upper_bound;  // Of ReLU.
  float scale;                   // Of the other activations.

  __host__ __device__ int slabs() const { return ceil_div(size.n, kSlabRows); }
  __host__ __device__ int steps() const { return ceil_div(size.k, kStepWords); }

  __host__ __device__ int64_t slab_index(int batch, int step, int row) const {
    return (int64_t{has_many_weights ? batch : 0} * steps() + step) * slabs() + row / kSlabRows;
  }
};

struct PortableParams {
  Product product;
  int tile_tokens;
};

struct StreamedParams {
  Product product;
  thin::Cut cut;
  int stages, prefetched_steps;
  bool evicts_weight;
};

// The tiling's M is along the channels, and its N along the tokens.
struct TilesParams {
  Product product;
  Tiling tiling;
  int buffers;
  int store_period;  // The steps between two pieces of the tile before: 2, 4 or 8.
};

void portable_product(const Context& context, const PortableParams& params);
void streamed_product(const Context& context, const StreamedParams& params);
template <class Sum>
void tiles_product(const Context& context, const TilesParams& params);

}  // namespace hpc::sparse24
