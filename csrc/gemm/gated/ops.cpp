#include "binding/export.h"
#include "gemm/gated/streamed.h"

namespace hpc {
namespace {

const binding::Export<streamed_product> export_streamed("streamed_product");

}  // namespace
}  // namespace hpc
