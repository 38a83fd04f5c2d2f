#include "attention/wide/sm90/hopper.h"
#include "binding/export.h"

namespace hpc::attention::wide {
namespace {

const binding::Export<forward_on_hopper> export_forward("attention_wide_forward_sm90");
const binding::Export<backward_on_hopper> export_backward("attention_wide_backward_sm90");

}  // namespace
}  // namespace hpc::attention::wide
