#include "binding/export.h"
#include "gemm/epilogue_gradient.h"
#include "gemm/repack.h"

namespace hpc {
namespace {

const binding::Export<epilogue_gradient> export_epilogue_gradient("epilogue_gradient");
const binding::Export<repack> export_repack("repack");

}  // namespace
}  // namespace hpc
