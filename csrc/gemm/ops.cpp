#include "binding/export.h"
#include "gemm/epilogue_gradient.h"

namespace hpc {
namespace {

const binding::Export<epilogue_gradient> export_epilogue_gradient("epilogue_gradient");

}  // namespace
}  // namespace hpc
