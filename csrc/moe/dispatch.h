// What surrounds the experts' products. A slot is one of a token's k choices. Sorting the slots by
// expert gives each a row in the products, and all tensors here are contiguous.
#pragma once

#include <cstdint>

#include "core/context.h"
#include "core/dtype.h"

namespace hpc {

// Filled from `Order` in hpc_ops/moe/dispatch.py.
struct ExpertOrder {
  int* indices;  // The three arrays below, and then the sort's scratch.
  int experts, slots, k;

  // The row after each expert's last.
  __host__ __device__ int* ends() const { return indices; }
  // Each slot's row, or -1 if its id names no expert.
  __host__ __device__ int* rows() const { return ends() + experts; }
  // Each row's token, up to the last end.
  __host__ __device__ int* tokens() const { return rows() + slots; }
};

struct SortParams {
  ExpertOrder order;
  const void* expert_ids;
  bool wide_ids;  // int64, or else int32.
  int blocks;

  // [blocks, experts]
  __host__ __device__ int* counts() const { return order.tokens() + order.slots; }
};

struct RowMatrix {
  void* data;
  DType dtype;
  int width;
};

struct SlotWeights {
  void* data;  // [slots], or null for ones.
  DType dtype;
};

struct SpreadParams {
  ExpertOrder order;
  const void* by_token;
  RowMatrix by_row;
};

struct CombineParams {
  ExpertOrder order;
  RowMatrix by_row;
  SlotWeights weights;
  void* by_token;
};

struct ClearParams {
  ExpertOrder order;
  RowMatrix by_row;
};

struct GateGradientParams {
  ExpertOrder order;
  // Comes as the gradient of the gated rows, less their weights, and leaves as the weighted rows.
  RowMatrix inner;
  const void* gate_up;
  SlotWeights weights;
  void* grad_gate_up;
  void* grad_weights;
};

// Stable: an expert's rows are in the order of their slots.
void moe_sort(const Context& context, const SortParams& params);
// Copies each token to its rows.
void moe_spread(const Context& context, const SpreadParams& params);
// Sums each token's weighted rows in fp32, in the order of its slots.
void moe_combine(const Context& context, const CombineParams& params);
// Zeroes the rows past the last end.
void moe_clear(const Context& context, const ClearParams& params);
void moe_gate_gradient(const Context& context, const GateGradientParams& params);

}  // namespace hpc
