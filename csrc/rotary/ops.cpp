#include "binding/export.h"
#include "rotary/rope.h"

namespace hpc {
namespace {

const binding::Export<rope> rotate("rope");
const binding::Export<rope_table_gradients> table_gradients("rope_table_gradients");

}  // namespace
}  // namespace hpc
