// Batches of small products. A block copies a share of them to shared memory, multiplies there,
// and writes its results as one span.
//
// The structs are filled from their namesakes in hpc_ops/gemm/routes/small/. Strides are in global
// memory, pitches are in shared memory, and both count bytes.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc::small {

struct Divisor {
  unsigned value;
  unsigned reciprocal;  // 2^31 / value, rounded up.
};

// Where the elements of a share lie in shared memory.
struct Pitches {
  int offset;
  int matrix, row, column;
};

// A share is copied in runs, as the aligned 16-byte chunks that cover them. Runs are numbered along
// an inner dimension and then an outer one. Each pitch equals its stride modulo 16, so elements
// keep their place within a chunk. A thread finds a chunk of the first pass, and then steps on.
struct Staging {
  int64_t group_stride, part_stride;
  int64_t extent;  // From the tensor's first byte to its end.
  int span;        // Likewise for a share.
  int inner_stride, outer_stride, pass_stride;
  int inner_pitch, outer_pitch, pass_pitch;
  int run_bytes;
  Divisor run_chunks, inner_runs;
  int outer_runs;
  int pass_chunks;
  Pitches pitches;
};

// They are dense, but for `padding` bytes after each run.
struct Results {
  Pitches pitches;
  Divisor run_chunks;
  int padding;
};

struct Operand {
  const void* data;  // Null if absent.
  Staging staging;
};

// How a factor's tiles leave shared memory: one element at a time, or in aligned vectors.
enum class Read : int { kElements, kAlongK, kAcrossK };

// Threads multiply the first four kinds of tile, and warps the others, on tensor cores.
enum class Tile : int { k1x1, k2x2, k4x4, k8x4, k16x16, k32x32 };

// A share is a group of whole matrices, or else a part of the rows of one.
struct Shares {
  int batch, m, n, k;
  int matrices, rows, parts;
  Tile tile;
  Divisor tiles_m, tiles_n;
  Read x_read, weight_read;
  int threads, shared_bytes;
  Results results;
  bool packed_out;   // Whether a thread's neighbouring columns make one aligned vector.
  bool in_place;     // The results overwrite the factors. No thread or warp then has two tiles.
  bool long_passes;  // Whether a factor's pass has more chunks than the block has threads.
  DType dtype, out_dtype;
};

// out = alpha * x @ weight.mT + bias + beta * residual
struct Params {
  void* out;
  Operand x, weight, bias, residual;
  float alpha, beta;
  Shares shares;
};

void multiply_in_threads(const Context& context, const Params& params);
void multiply_in_warps(const Context& context, const Params& params);

}  // namespace hpc::small
