// The cross-entropy of each row of logits, and its gradient written over them, in one pass.
#pragma once

#include "core/context.h"
#include "core/dtype.h"
#include "probability/layout.h"

namespace hpc::loss {

constexpr int kTokenBytes = 48;

// The last few classes may lie in a matrix of their own, which keeps the others' rows aligned.
struct LogitsProblem {
  void* logits;  // Dense and aligned, as is
  void* rest;    // this, which may be absent.
  int classes, rest_classes;
  const int64_t* labels;
  int64_t ignore_index;
  float kept;           // 1 - smoothing
  float floor;          // smoothing / all classes
  float softcap;        // Zero if there is none.
  float scale;          // Multiplies the gradient, as do
  const float* scales;  // these, one for each row, which may be absent.
  float* terms;         // Receives each row's loss, and whether it counts as 1 or 0.
};

struct LogitsToGradientParams {
  LogitsProblem problem;
  DType dtype;
  void* tokens;                // kTokenBytes for each row.
  void* workspace;             // For the parts' statistics.
  probability::Layout layout;  // Of rows.
};

void logits_to_gradient(const Context& context, const LogitsToGradientParams& params);

}  // namespace hpc::loss
