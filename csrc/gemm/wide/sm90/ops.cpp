#include "binding/export.h"
#include "gemm/wide/sm90/wide.h"

namespace hpc::sm90 {
namespace {

void wide(const Context& context, const WideParams& params) {
  using enum WideMethod;
  dispatch_value<kBf16, kFp16, kSplit, kTf32>(
      params.method, [&]<WideMethod kMethod>() { wide_product<kMethod>(context, params); });
}

const binding::Export<wide> export_wide("wide_sm90");

}  // namespace
}  // namespace hpc::sm90
