#include "binding/export.h"
#include "linalg/linalg.h"

namespace hpc {
namespace {

const binding::Export<linalg::run> solver("linalg");

}  // namespace
}  // namespace hpc
