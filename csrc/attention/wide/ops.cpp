#include "attention/wide/stored.h"
#include "attention/wide/wide.h"
#include "binding/export.h"

namespace hpc::attention::wide {
namespace {

void backward(const Context& context, const BackwardParams& params) {
  query_gradient(context, params);
  key_gradients(context, params);
}

const binding::Export<forward> export_forward("attention_wide_forward");
const binding::Export<backward> export_backward("attention_wide_backward");
const binding::Export<stored_weights> export_weights("attention_stored_weights");
const binding::Export<stored_slopes> export_slopes("attention_stored_slopes");

}  // namespace
}  // namespace hpc::attention::wide
