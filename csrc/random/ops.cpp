#include "binding/export.h"
#include "random/distributions.h"

namespace hpc::sampling {
namespace {

using binding::Export;

const Export<bits> export_bits("random_bits");
const Export<uniform> export_uniform("random_uniform");
const Export<normal> export_normal("random_normal");
const Export<log_normal> export_log_normal("random_log_normal");
const Export<poisson> export_poisson("random_poisson");

}  // namespace
}  // namespace hpc::sampling
