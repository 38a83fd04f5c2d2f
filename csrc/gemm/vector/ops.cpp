#include "binding/export.h"
#include "gemm/vector/vector.h"

namespace hpc::thin {
namespace {

const binding::Export<vector_product> export_vector_product("gemm_vector");
const binding::Export<dot_products> export_dot_products("gemm_dots");

}  // namespace
}  // namespace hpc::thin
