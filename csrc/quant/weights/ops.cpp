#include "binding/export.h"
#include "quant/weights/params.h"

namespace hpc::quant::weights {
namespace {

const binding::Export<direct_product> export_direct("quant_weights_direct");

}  // namespace
}  // namespace hpc::quant::weights
