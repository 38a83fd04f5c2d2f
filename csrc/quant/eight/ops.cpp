#include "binding/export.h"
#include "quant/eight/portable.h"

namespace hpc::quant::eight {
namespace {

const binding::Export<portable_product> export_portable("eight_portable");

}  // namespace
}  // namespace hpc::quant::eight
