#include "binding/export.h"
#include "conv/implicit/sm90/implicit.h"
#include "conv/implicit/sm90/rearrange.h"

namespace hpc::sm90::conv {
namespace {

using enum Method;

void gather(const Context& context, const GatherParams& params) {
  dispatch_value<kBf16, kFp16, kParts, kTf32>(
      params.plan.method, [&]<Method kMethod>() { gather_by<kMethod>(context, params); });
}

void correlate(const Context& context, const CorrelationParams& params) {
  dispatch_value<kBf16, kFp16, kParts, kTf32>(
      params.plan.method, [&]<Method kMethod>() { correlate_by<kMethod>(context, params); });
}

const binding::Export<gather> export_gather("conv_gather_sm90");
const binding::Export<correlate> export_correlate("conv_correlate_sm90");
const binding::Export<rearrange> export_rearrange("conv_rearrange_sm90");

}  // namespace
}  // namespace hpc::sm90::conv
