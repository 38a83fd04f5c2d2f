#include "binding/export.h"
#include "probability/cross_entropy.h"
#include "probability/logits_to_gradient.h"
#include "probability/scale_rows.h"
#include "probability/softmax.h"

namespace hpc::probability {
namespace {

const binding::Export<softmax_forward> export_softmax("softmax_forward");
const binding::Export<softmax_backward> export_softmax_backward("softmax_backward");
const binding::Export<cross_entropy_forward> export_loss("cross_entropy_forward");
const binding::Export<cross_entropy_backward> export_loss_backward("cross_entropy_backward");
const binding::Export<total_loss> export_total("total_loss");
const binding::Export<logits_to_gradient> export_in_place("logits_to_gradient");
const binding::Export<scale_rows> export_scale_rows("scale_rows");

}  // namespace
}  // namespace hpc::probability
