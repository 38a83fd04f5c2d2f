// Rotary position embedding of queries and keys, and its gradients.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc {

struct HeadStrides {
  int64_t batch, head, position, channel;
};

// Queries or keys, [batch, count, length, depth], and a second tensor of that shape.
struct HeadsLayout {
  int count;
  HeadStrides input, second;
};

struct TableStrides {
  int64_t batch, position, channel;
};

struct RopeLayout {
  DType dtype;
  bool fp32_tables;
  int batch, length, depth;
  int rotated;  // The leading channels that turn; the rest are copied.
  bool interleaved;
  HeadsLayout q, k;
  TableStrides cos, sin;
};

// What a thread moves in one access. The caller answers for the alignment.
enum class RopeAccess : int {
  kElements,  // Any strides.
  kPairs,     // 16 bytes of its own channels, but their partners and the tables two at a time.
  kPacks,     // 16 bytes of each.
};

struct RopeWalk {
  RopeAccess access;
  int heads_per_thread;
  int threads;
  bool heads_inside;  // Whether neighbouring threads take other heads, or else other positions.
};

struct RopeParams {
  const void *q, *k, *cos, *sin;
  void *q_out, *k_out;  // The layout's second tensors.
  bool transposed;      // Applies the rotation's transpose, which gives the inputs' gradients.
  RopeLayout layout;
  RopeWalk walk;
};

struct RopeTableGradientParams {
  const void *q, *k;
  const void *q_grad, *k_grad;  // The layout's second tensors.
  void *cos_grad, *sin_grad;    // Contiguous. A batch stride of zero sums over the batch.
  RopeLayout layout;
};

void rope(const Context& context, const RopeParams& params);
void rope_table_gradients(const Context& context, const RopeTableGradientParams& params);

}  // namespace hpc
