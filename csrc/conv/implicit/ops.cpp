#include "binding/export.h"
#include "conv/implicit/implicit.h"

namespace hpc::sm80 {
struct tf32;
}

namespace hpc::conv::portable {
namespace {

template <class Body>
void with_factor_type(const Choice& choice, Body body) {
  if (choice.is_tf32) return body.template operator()<sm80::tf32>();
  dispatch_float(choice.dtype, body);
}

void image(const Context& context, const ImageParams& params) {
  with_factor_type(params.plan.choice, [&]<class T>() { Passes<T>::image(context, params); });
}

void weight(const Context& context, const WeightParams& params) {
  with_factor_type(params.plan.choice, [&]<class T>() { Passes<T>::weight(context, params); });
  if (params.partials)
    sum_partials(context, {params.partials, params.out, nullptr, params.plan.sum});
}

const binding::Export<image> export_image("conv_portable_image");
const binding::Export<weight> export_weight("conv_portable_weight");

}  // namespace
}  // namespace hpc::conv::portable
