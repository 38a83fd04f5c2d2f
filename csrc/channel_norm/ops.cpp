#include "binding/export.h"
#include "channel_norm/channel_norm.h"

namespace hpc {
namespace {

const binding::Export<channel_norm::forward> export_forward("channel_norm_forward");
const binding::Export<channel_norm::backward> export_backward("channel_norm_backward");

}  // namespace
}  // namespace hpc
