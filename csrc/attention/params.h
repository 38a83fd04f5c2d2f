// What Python tells every attention kernel. Filled from hpc_ops/attention/problem.py.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

#include "core/dtype.h"
#include "core/philox_key.h"

namespace hpc::attention {

// [batch, head, row, dense]. Strides count elements, and zero repeats. Null for an absent tensor.
struct Planes {
  void* data;
  int64_t batch_stride, head_stride, row_stride;

  __host__ __device__ int64_t offset(int batch, int head, int row) const {
    return batch * batch_stride + head * head_stride + row * row_stride;
  }

  template <class T>
  __host__ __device__ T* row(int batch, int head, int row) const {
    return static_cast<T*>(data) + offset(batch, head, row);
  }
};

// Rows are whole, aligned 16-byte packs, and do not overlap.
using Heads = Planes;

// No side is zero. For packed sequences: their number, and the lengths of the whole tensors.
struct AttentionSize {
  int batch, heads, kv_heads, queries, keys, depth, value_depth;
};

// Where packed sequences start: batch + 1 numbers, which nobody has checked. Null if not packed.
struct Offsets {
  const int* queries;
  const int* keys;
};

constexpr int kFar = 1 << 29;

// The keys that a query sees on each side of the diagonal, or kFar.
struct Band {
  int left, right;
  bool bottom_right;
};

enum class MaskKind : int { kNone, kBoolean, kBf16, kFp16, kFp32 };

constexpr int kMaskBlock = 64;
// The bits of a block's state: some score is visible; some score is hidden or changed.
constexpr int kVisible = 1, kAltered = 2;

struct Mask {
  Planes values;  // Rows start on 16-byte boundaries, and may be read to the end of a pack.
  Planes states;  // A byte for each block of kMaskBlock x kMaskBlock scores, or null.
  MaskKind kind;

  __host__ __device__ bool exists() const { return kind != MaskKind::kNone; }
  __host__ __device__ bool is_additive() const { return kind > MaskKind::kBoolean; }
};

struct DropoutParams {
  PhiloxKey key;
  int threshold;  // Of 2^15 weights, this many are dropped.
  float rescale;
};

// A score is softcap * tanh(scale * q.k / softcap) + mask. A mask and dropout come with neither a
// cap, sinks nor packed sequences.
struct Scoring {
  float scale;
  float softcap;  // Zero for none.
  Band band;
  Mask mask;
  const float* sinks;  // [heads], or null.
  DropoutParams dropout;

  // Whether the scale can be left to the exponential.
  __host__ __device__ bool scales_late() const {
    return scale > 0.0f && softcap == 0.0f && !mask.is_additive();
  }
};

struct AttentionCall {
  Heads q, k, v, out;
  // [batch, heads, queries], or [heads, tokens]. Natural logarithms; -inf where a row sees nothing.
  float* lse;
  // Only under an additive mask, whose values may swallow a logarithm: `lse` is relative to these.
  float* peaks;
  AttentionSize size;
  Offsets offsets;
  Scoring scoring;
  DType dtype;
};

// Every row of the three gradients is written, with zeros outside all packed sequences.
struct BackwardCall {
  AttentionCall forward;
  Heads grad;
  const float* lse_grad;  // Laid out as `lse`, or null.
  Heads q_grad, k_grad, v_grad;
  // Zeroed fp32, or null. Rows start on 16-byte boundaries. Added to atomically where it repeats.
  Planes mask_grad;
  float* deltas;  // If not null, receives sum(grad * out) - lse_grad, laid out as `lse`.
};

}  // namespace hpc::attention
