#include "binding/export.h"
#include "gemm/sm90/gemm.h"

namespace hpc::sm90 {
namespace {

void gemm(const Context& context, const GemmParams& params) {
  dispatch_half(params.dtype, [&]<class T>() { gemm_in<T>(context, params); });
}

const binding::Export<gemm> export_gemm("gemm_sm90");

}  // namespace
}  // namespace hpc::sm90
