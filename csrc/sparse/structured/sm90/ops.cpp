#include "binding/export.h"
#include "sparse/structured/product.h"

namespace hpc::sparse24 {
namespace {

void any_tiles_product(const Context& context, const TilesParams& params) {
  if (params.product.type == Type::kInt8) return tiles_product<uint32_t>(context, params);
  tiles_product<float>(context, params);
}

const binding::Export<any_tiles_product> export_tiles("sparse24_tiles");
const binding::Export<streamed_product> export_streamed("sparse24_streamed");

}  // namespace
}  // namespace hpc::sparse24
