// What Python tells the kernels of a thin product, whose output has few rows or few columns.
//
// The factor that has the few is the thin one, and its rows are called tokens. The other is the
// large one. Both are [rows, K].
#pragma once

#include <cstdint>

#include "core/activation.h"
#include "core/dtype.h"
#include "tile/params.h"

namespace hpc::thin {

// Filled from `Strides` in hpc_ops/gemm/routes/few_rows/views.py. They count elements.
struct Strides {
  int64_t batch, row, column;
};

// A batch of matrices at any address. `data` is null for an absent tensor.
struct Strided {
  const void* data;
  Strides strides;

  template <class T>
  __device__ __forceinline__ const T* at(int batch, int row, int column) const {
    return static_cast<const T*>(data) + batch * strides.batch + row * strides.row +
           column * strides.column;
  }
};

// out = activation(kept = alpha * sum + bias + beta * residual). All but `out` may be absent.
struct Output {
  void* out;   // Dense, and aligned to 16 bytes.
  void* kept;  // Likewise.
  Strided bias, residual;
  float alpha, beta;
  Activation activation;
  bool is_fp32;  // Or else all four have the factors' type.
  ProductSize size;
};

// Filled from `Cut` in hpc_ops/gemm/routes/few_rows/cuts.py. A block sums a range of K for a tile.
struct Cut {
  bool swapped;  // Whether the tokens are the output's columns.
  int tile_rows, tile_tokens;
  int cluster;  // The blocks that add up their sums in shared memory.
  int parts;    // The clusters that share a tile. With several, a second kernel adds up their sums.
};

}  // namespace hpc::thin
