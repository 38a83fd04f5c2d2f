#include "binding/export.h"
#include "probability/cross_entropy.h"
#include "probability/softmax.h"

namespace hpc::probability {
namespace {

const binding::Export<softmax_forward> export_softmax("softmax_forward");
const binding::Export<softmax_backward> export_softmax_backward("softmax_backward");
const binding::Export<cross_entropy_forward> export_loss("cross_entropy_forward");
const binding::Export<cross_entropy_backward> export_loss_backward("cross_entropy_backward");
const binding::Export<total_loss> export_total("total_loss");

}  // namespace
}  // namespace hpc::probability
