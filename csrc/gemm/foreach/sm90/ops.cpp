#include "binding/export.h"
#include "gemm/foreach/list.h"

namespace hpc::list {
namespace {

const binding::Export<multiply_sm90> export_multiply("foreach_mm_sm90");

}  // namespace
}  // namespace hpc::list
