#include "attention/decode/decode.h"
#include "binding/export.h"

namespace hpc::attention::decode {
namespace {

void decode(const Context& context, const DecodeParams& params) {
  dispatch_float(params.call.dtype, [&]<class T>() { decode_as<T>(context, params); });
}

const binding::Export<decode> export_decode("attention_decode");

}  // namespace
}  // namespace hpc::attention::decode
