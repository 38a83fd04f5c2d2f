#include "binding/export.h"
#include "conv/steps/steps.h"

namespace hpc::conv::steps {
namespace {

const binding::Export<naive> export_naive("conv_naive");
const binding::Export<unfold> export_unfold("conv_unfold");

}  // namespace
}  // namespace hpc::conv::steps
