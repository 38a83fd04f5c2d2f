#include "binding/export.h"
#include "selection/topk.h"

namespace hpc {
namespace {

const binding::Export<topk_thread> thread("topk_thread");
const binding::Export<topk_warp> warp("topk_warp");
const binding::Export<topk_block> block("topk_block");

}  // namespace
}  // namespace hpc
