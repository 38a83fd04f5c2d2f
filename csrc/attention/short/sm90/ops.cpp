#include "attention/short/sm90/whole_head.h"
#include "binding/export.h"

namespace hpc::attention::sm90::whole_head {
namespace {

const binding::Export<forward> export_forward("attention_whole_head_forward");
const binding::Export<backward> export_backward("attention_whole_head_backward");

}  // namespace
}  // namespace hpc::attention::sm90::whole_head
