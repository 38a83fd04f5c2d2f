#include "binding/export.h"
#include "moe/route.h"

namespace hpc {
namespace {

const binding::Export<moe_route> route("moe_route");
const binding::Export<moe_weigh> weigh("moe_weigh");
const binding::Export<moe_route_backward> route_backward("moe_route_backward");

}  // namespace
}  // namespace hpc
