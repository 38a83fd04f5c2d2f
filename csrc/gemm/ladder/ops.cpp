#include "binding/export.h"
#include "gemm/ladder/ladder.h"

namespace hpc::ladder {
namespace {

const binding::Export<gemm> export_gemm("gemm_ladder");

}  // namespace
}  // namespace hpc::ladder
