#include "binding/export.h"
#include "gemm/small/small.h"

namespace hpc::small {
namespace {

void multiply(const Context& context, const Params& params) {
  if (params.shares.tile >= Tile::k16x16) return multiply_in_warps(context, params);
  multiply_in_threads(context, params);
}

const binding::Export<multiply> export_multiply("gemm_small");

}  // namespace
}  // namespace hpc::small
