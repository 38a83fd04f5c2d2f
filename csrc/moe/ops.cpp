#include "binding/export.h"
#include "moe/dispatch.h"
#include "moe/route.h"

namespace hpc {
namespace {

const binding::Export<moe_route> route("moe_route");
const binding::Export<moe_weigh> weigh("moe_weigh");
const binding::Export<moe_route_backward> route_backward("moe_route_backward");
const binding::Export<moe_sort> sort("moe_sort");
const binding::Export<moe_spread> spread("moe_spread");
const binding::Export<moe_combine> combine("moe_combine");
const binding::Export<moe_clear> clear("moe_clear");
const binding::Export<moe_gate_gradient> gate_gradient("moe_gate_gradient");

}  // namespace
}  // namespace hpc
