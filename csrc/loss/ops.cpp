#include "binding/export.h"
#include "loss/logits_to_gradient.h"
#include "loss/scale_rows.h"

namespace hpc::loss {
namespace {

const binding::Export<logits_to_gradient> export_logits_to_gradient("logits_to_gradient");
const binding::Export<scale_rows> export_scale_rows("scale_rows");

}  // namespace
}  // namespace hpc::loss
