#include "attention/mask_states.h"
#include "binding/export.h"

namespace hpc::attention {
namespace {

const binding::Export<find_mask_states> export_mask_states("attention_mask_states");

}  // namespace
}  // namespace hpc::attention
