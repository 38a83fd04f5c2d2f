#include "binding/export.h"
#include "quant/weights/sm90/products.h"

namespace hpc::quant::weights {
namespace {

void streamed(const Context& context, const StreamedParams& params) {
  dispatch_half(params.product.shape.dtype,
                [&]<class T>() { streamed_product<T>(context, params); });
}

void tiled(const Context& context, const TiledParams& params) {
  dispatch_half(params.product.shape.dtype, [&]<class T>() { tiled_product<T>(context, params); });
}

const binding::Export<streamed> export_streamed("quant_weights_streamed");
const binding::Export<tiled> export_tiled("quant_weights_tiled");

}  // namespace
}  // namespace hpc::quant::weights
