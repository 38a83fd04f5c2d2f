#include "binding/export.h"
#include "gemm/grouped/grouped.h"

namespace hpc::sm80 {

struct tf32;

namespace {

void grouped(const Context& context, const GroupedParams& params) {
  if (params.product.is_tf32) return grouped_in<tf32>(context, params);
  dispatch_float(params.product.dtype, [&]<class T>() { grouped_in<T>(context, params); });
}

const binding::Export<grouped> export_grouped("grouped_mm_pipelined");

}  // namespace
}  // namespace hpc::sm80
