#include "binding/export.h"
#include "gemm/grouped/grouped.h"

namespace hpc::sm90 {
namespace {

void grouped(const Context& context, const GroupedParams& params) {
  dispatch_half(params.product.dtype, [&]<class T>() { grouped_in<T>(context, params); });
}

const binding::Export<grouped> export_grouped("grouped_mm_sm90");

}  // namespace
}  // namespace hpc::sm90
