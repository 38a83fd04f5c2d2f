// A quantized matrix, as the kernels that write or expand it see it.
#pragma once

#include <cstdint>

namespace hpc::quant::convert {

// In the order of the formats' codes in hpc_ops/quant/formats.py.
enum class Format : int { kInt8, kInt4, kFp8, kFp8E5m2 };

struct Coded {
  void* data;
  float* scale;        // [blocks down, blocks across]
  int8_t* zero_point;  // Likewise, or null.
  int64_t stride;      // Between rows of `data`, in its elements.
  int block_rows;
  int block_columns;  // A multiple of 8, or all of them.
  int blocks_across;
  Format format;
  bool restores;  // Whether `data` takes the dequantized values, in the input's type.
};

}  // namespace hpc::quant::convert
