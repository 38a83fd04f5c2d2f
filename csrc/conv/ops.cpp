#include "binding/export.h"
#include "conv/plane_gradient.h"
#include "conv/repack.h"

namespace hpc::conv {
namespace {

const binding::Export<repack> export_repack("conv_repack");
const binding::Export<sum_partials> export_sum_partials("conv_sum_partials");
const binding::Export<plane_gradient> export_plane_gradient("conv_plane_gradient");

}  // namespace
}  // namespace hpc::conv
