#include "binding/export.h"
#include "conv/depthwise/depthwise.h"

namespace hpc::conv::depthwise {
namespace {

const binding::Export<slide> sliding("depthwise_sliding");
const binding::Export<filter_lines> lines("depthwise_lines");
const binding::Export<multiply_bands> banded("depthwise_banded");
const binding::Export<roll_mosaic> mosaic("depthwise_mosaic");
const binding::Export<roll_stacks> stacks("depthwise_stacks");
const binding::Export<general> any("depthwise_general");

}  // namespace
}  // namespace hpc::conv::depthwise
