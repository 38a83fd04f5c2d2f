// What Python tells every tiled product: its size, how to cut it, and what follows the sum.
#pragma once

#include "core/activation.h"
#include "core/matrices.h"

namespace hpc {

struct ProductSize {
  int batch, m, n, k;
};

// Filled from `Tiling` in hpc_ops/gemm/routes/dense/tilings.py. A patch is the tiles of one
// cluster.
struct Tiling {
  int tile_m, tile_n;
  int cluster_m, cluster_n;  // Powers of two. A cluster's blocks share their loads.
  int stages;
  int clusters;       // The size of the persistent grid.
  int band;           // The rows of patches that are walked together, column by column.
  int split_patches;  // The last patches are each cut along K...
  int splits;         // ...into this many parts, none of them empty.
  int first_steps;    // The first part's length. The others share the rest equally.
};

// out = activation(alpha * sum + bias + beta * residual). All but `out` may be absent.
struct Epilogue {
  void* out;          // Dense, and aligned to 16 bytes.
  void* kept;         // Likewise; receives the input of the activation, if there is one.
  const void* bias;   // Aligned to 16 bytes.
  Matrices residual;  // Row-major.
  float alpha, beta;
  Activation activation;
};

}  // namespace hpc
