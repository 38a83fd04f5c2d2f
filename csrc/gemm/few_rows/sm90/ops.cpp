#include "binding/export.h"
#include "gemm/few_rows/sm90/few_rows.h"

namespace hpc::thin {
namespace {

void few_rows(const Context& context, const FewRowsParams& params) {
  dispatch_half(params.dtype, [&]<class T>() { few_rows_in<T>(context, params); });
}

const binding::Export<few_rows> export_few_rows("gemm_few_rows");

}  // namespace
}  // namespace hpc::thin
