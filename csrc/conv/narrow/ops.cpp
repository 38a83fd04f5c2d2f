#include "binding/export.h"
#include "conv/narrow/narrow.h"

namespace hpc::conv::narrow {
namespace {

template <auto kPartials>
void summed(const Context& context, const WeightParams& params) {
  kPartials(context, params);
  sum_partials(context, {params.partials, params.weight, params.bias, params.sum});
}

const binding::Export<stem_forward> export_stem("conv_stem_forward");
const binding::Export<stem_input_gradient> export_stem_input("conv_stem_input_gradient");
const binding::Export<summed<stem_weight_gradient>> export_stem_weight("conv_stem_weight_gradient");
const binding::Export<groups_forward> export_groups("conv_groups_forward");
const binding::Export<groups_input_gradient> export_groups_input("conv_groups_input_gradient");
const binding::Export<summed<groups_weight_gradient>> export_groups_weight(
    "conv_groups_weight_gradient");

}  // namespace
}  // namespace hpc::conv::narrow
