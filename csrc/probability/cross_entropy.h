#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "probability/layout.h"

namespace hpc::probability {

// In the order of REDUCTIONS in hpc_ops/probability/loss_ops.py.
enum class Reduction : int { kNone, kSum, kMean };

constexpr int kMaxTotalBlocks = 256;

// For tensors with one value for each sample or class, too small to merit a template argument.
struct AnyFloats {
  void* data;
  DType dtype;
};

// What forward leaves for backward about each sample. The loss's divisor follows the last.
struct alignas(8) Summary {
  float max;
  // The sum of the coefficients of the log-probabilities in the loss, over that of exp(x - max).
  float mass_per_sum;
};

struct LossProblem {
  Rows x;                 // From `rows_in_phase`, with a row for each outer index.
  Rows probabilities;     // Likewise. Null if there are labels,
  const int64_t* labels;  // which are dense.
  AnyFloats weight;       // May be null. It is fp32 if there is smoothing or no labels.
  Summary* summaries;
  DType dtype;
  bool widened;  // Whether the probabilities are fp32, whatever `x` is.
  int classes;
  int64_t ignore_index;
  float kept;   // 1 - smoothing
  float floor;  // smoothing / classes
  Reduction reduction;
};

struct CrossEntropyParams {
  LossProblem problem;
  AnyFloats loss;
  // Two floats for each of kMaxTotalBlocks and for each sample, then the parts' statistics.
  void* workspace;
  Layout layout;
};

struct CrossEntropyBackwardParams {
  LossProblem problem;
  AnyFloats grad;  // Dense.
  void* grad_x;
  Layout layout;
};

struct TotalParams {
  void* workspace;  // Two floats for each of kMaxTotalBlocks, then each sample's loss and weight.
  int64_t samples;
  Reduction reduction;
  AnyFloats loss;
  float* divisor;
};

void total_loss(const Context& context, const TotalParams& params);
void cross_entropy_forward(const Context& context, const CrossEntropyParams& params);
void cross_entropy_backward(const Context& context, const CrossEntropyBackwardParams& params);

}  // namespace hpc::probability
