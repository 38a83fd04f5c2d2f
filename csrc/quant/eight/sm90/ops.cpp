#include "binding/export.h"
#include "quant/eight/sm90/products.h"

namespace hpc::quant::eight {
namespace {

void tiles_product(const Context& context, const TilesParams& params) {
  using enum Summing;
  if (params.product.x.layout.type == Type::kInt8) return tiles_in<kInteger>(context, params);
  params.is_fast ? tiles_in<kFast>(context, params) : tiles_in<kPromoted>(context, params);
}

const binding::Export<tiles_product> export_tiles("eight_tiles");
const binding::Export<few_rows_product> export_few_rows("eight_few_rows");

}  // namespace
}  // namespace hpc::quant::eight
