// A tensor seen as a batch of matrices, each dense along its rows or along its columns.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

namespace hpc {

// Filled from `Layout` in hpc_ops/gemm/operands.py. Strides count elements.
struct MatrixLayout {
  int64_t stride;        // Between rows, or between columns if not row-major.
  int64_t batch_stride;  // Zero if the whole batch shares one matrix.
  bool row_major;
};

// `data` is null for an absent tensor.
struct Matrices {
  const void* data;
  MatrixLayout layout;
};

// The dense side of every box: the span of the 128-byte swizzle.
constexpr int kBoxBytes = 128;

// Lets the copy engine load swizzled boxes of `box_lines` rows (columns, if not row-major), with
// zeros beyond the edges. Coordinates are (along a line, line, batch). The address and the strides
// must be multiples of 16 bytes.
CUtensorMap tensor_map(const Matrices& matrices, int element_bytes, int batch, int rows,
                       int columns, int box_lines, bool rounds_to_tf32 = false);

// The same in five dimensions, the dense one first.
CUtensorMap tensor_map(const void* data, int element_bytes, const std::array<int, 5>& sizes,
                       const std::array<int64_t, 4>& stride_bytes, int box_lines);

}  // namespace hpc
