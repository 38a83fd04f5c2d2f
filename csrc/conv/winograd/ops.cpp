#include "binding/export.h"
#include "conv/winograd/winograd.h"

namespace hpc::conv {
namespace {

const binding::Export<winograd_spread> export_spread("conv_winograd_spread");
const binding::Export<winograd_fold> export_fold("conv_winograd_fold");

}  // namespace
}  // namespace hpc::conv
