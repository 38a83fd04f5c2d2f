#include "attention/wide/sm90/forward.h"
#include "binding/export.h"

namespace hpc::attention::wide {
namespace {

const binding::Export<forward_on_hopper> export_forward("attention_wide_forward_sm90");

}  // namespace
}  // namespace hpc::attention::wide
