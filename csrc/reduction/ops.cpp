#include "binding/export.h"
#include "reduction/norm.h"

namespace hpc {
namespace {

const binding::Export<norm_forward> export_norm_forward("norm_forward");
const binding::Export<norm_forward_staged> export_norm_forward_staged("norm_forward_staged");
const binding::Export<norm_backward> export_norm_backward("norm_backward");

}  // namespace
}  // namespace hpc
