// What a job tells a block about one tile of out = activation(alpha * a @ b.T + addends).
// Addresses need only their element's alignment, and strides count elements.
#pragma once

#include <cstdint>

#include "core/activation.h"

namespace hpc::sm80 {

// A [rows, K] matrix, dense along K or else along its rows.
struct Factor {
  const void* data;
  int64_t stride;  // Along the other dimension. It may be zero.
  int rows;        // None from here on is read, nor its output written.
  bool k_major;
};

// `data` is null for an absent tensor.
struct Addend {
  const void* data = nullptr;
  int64_t row_stride = 0, column_stride = 0;
};

struct TileOutput {
  void* out;       // Dense along its rows.
  int64_t stride;  // Between them.
  // Whether `out` and the tensors below are fp32. If not, they have the factors' type.
  bool is_fp32 = false;
  // Receives the input of the activation. It has the stride of `out`, and its place in 16 bytes.
  void* kept = nullptr;
  Addend bias = {};  // Its row stride is ignored.
  Addend residual = {};
  float alpha = 1, beta = 1;
  Activation activation = Activation::kNone;
};

struct TileTask {
  Factor a, b;
  TileOutput output;
  int row, column;     // Of the tile's first element, which is inside the output.
  int first_k, depth;  // The range of K. It may start anywhere, and be empty.
};

}  // namespace hpc::sm80
