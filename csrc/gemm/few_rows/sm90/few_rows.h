// A thin product in bf16 or fp16 on Hopper, with the large factor on wgmma's 64-row side.
#pragma once

#include "core/context.h"
#include "gemm/thin/params.h"

namespace hpc::thin {

// Filled from `Flow` in hpc_ops/gemm/routes/few_rows/streamed.py. Lengths are in steps of 64.
struct Flow {
  int stages;
  int prefetched;  // How much L2 is asked for while the prior kernel ends.
  int notice;      // How long before its last step a block admits the next kernel.
  // Whether a factor is read about once, and should be the first to leave L2.
  bool evicts_large, evicts_thin;
};

struct FewRowsParams {
  Matrices large, thin;
  Output output;
  float* partials;
  DType dtype;
  Cut cut;  // Up to 128 rows: 64 or 128 if the large factor is column-major.
  Flow flow;
};

// Compiled once for each type, in the file of its name.
template <class T>
void few_rows_in(const Context& context, const FewRowsParams& params);

}  // namespace hpc::thin
