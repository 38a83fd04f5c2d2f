#include "attention/key_parts.h"
#include "attention/mask_states.h"
#include "binding/export.h"

namespace hpc::attention {
namespace {

const binding::Export<find_mask_states> export_mask_states("attention_mask_states");
const binding::Export<sum_key_parts> export_key_parts("attention_key_parts");

}  // namespace
}  // namespace hpc::attention
