#include "binding/export.h"
#include "sparse/structured/convert.h"
#include "sparse/structured/product.h"

namespace hpc::sparse24 {
namespace {

const binding::Export<convert> export_convert("sparse24_convert");
const binding::Export<prune_tiles> export_prune_tiles("sparse24_prune_tiles");
const binding::Export<portable_product> export_portable("sparse24_portable");

}  // namespace
}  // namespace hpc::sparse24
