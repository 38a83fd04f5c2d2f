#include "binding/export.h"
#include "elementwise/maps.h"
#include "elementwise/transpose.h"

namespace hpc::elementwise {
namespace {

using binding::Export;

const Export<activation_forward> export_activation_forward("activation");
const Export<activation_backward> export_activation_backward("activation_backward");
const Export<gated_forward> export_gated_forward("gated");
const Export<gated_backward> export_gated_backward("gated_backward");
const Export<axpby> export_axpby("axpby");
const Export<axpby_backward> export_axpby_backward("axpby_backward");
const Export<affine> export_affine("affine");
const Export<fill> export_fill("fill");
const Export<cast> export_cast("cast");
const Export<dropout> export_dropout("dropout");
const Export<transpose> export_transpose("transpose");

}  // namespace
}  // namespace hpc::elementwise
