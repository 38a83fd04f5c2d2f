#include "binding/export.h"
#include "gemm/pipelined/pipelined.h"
#include "gemm/thin/part_sum.h"

namespace hpc::sm80 {

struct tf32;

namespace {

void pipelined(const Context& context, const PipelinedParams& params) {
  if (params.is_tf32) {
    pipelined_in<tf32>(context, params);
  } else {
    dispatch_float(params.dtype, [&]<class T>() { pipelined_in<T>(context, params); });
  }
  thin::sum_parts(context, params.partials, params.split.parts, params.output, params.dtype);
}

const binding::Export<pipelined> export_pipelined("gemm_pipelined");

}  // namespace
}  // namespace hpc::sm80
