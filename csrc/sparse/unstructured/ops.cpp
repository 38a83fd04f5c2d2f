#include "binding/export.h"
#include "sparse/unstructured/products.h"

namespace hpc::sparse {
namespace {

const binding::Export<multiply_balanced> export_balanced("sparse_balanced");
const binding::Export<multiply_scattered> export_scattered("sparse_scattered");
const binding::Export<multiply_sampled> export_sampled("sparse_sampled");

}  // namespace
}  // namespace hpc::sparse
