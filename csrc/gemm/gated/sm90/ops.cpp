#include "binding/export.h"
#include "gemm/gated/sm90/gated.h"

namespace hpc::sm90 {
namespace {

const binding::Export<gated_linear> export_gated("gated_linear_sm90");

}  // namespace
}  // namespace hpc::sm90
