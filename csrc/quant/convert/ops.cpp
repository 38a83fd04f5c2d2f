#include "binding/export.h"
#include "quant/convert/convert.h"

namespace hpc::quant::convert {
namespace {

const binding::Export<quantize_rows> rows("quantize_rows");
const binding::Export<quantize_tiles> tiles("quantize_tiles");
const binding::Export<dequantize> expansion("dequantize");
const binding::Export<code_sums> sums("code_sums");

}  // namespace
}  // namespace hpc::quant::convert
