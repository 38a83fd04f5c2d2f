#include "binding/export.h"
#include "gemm/foreach/list.h"

namespace hpc::list {
namespace {

const binding::Export<multiply> export_multiply("foreach_mm");

}  // namespace
}  // namespace hpc::list
