// Where a quantized product goes, and what its sums meet on the way.
#pragma once

#include "core/activation.h"

namespace hpc::quant {

// In the order of TYPE_CODES in hpc_ops/quant/problem.py.
enum class Type : int { kBf16, kFp16, kFp32, kInt8, kE4m3, kE5m2 };

struct Output {
  void* out;           // Dense, and aligned to 16 bytes.
  const void* bias;    // May be null.
  const float* scale;  // What an 8-bit output is divided by.
  Activation activation;
  Type type, bias_type;
};

}  // namespace hpc::quant
