#include "binding/export.h"
#include "moe/sm90/gate_up.h"

namespace hpc::sm90 {
namespace {

const binding::Export<moe_gate_up> gate_up("moe_gate_up_sm90");

}  // namespace
}  // namespace hpc::sm90
