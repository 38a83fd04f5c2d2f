#include "attention/decode/decode.h"
#include "binding/export.h"

namespace hpc::attention::decode {
namespace {

void stream(const Context& context, const DecodeParams& params) {
  dispatch_half(params.call.dtype, [&]<class T>() { stream_as<T>(context, params); });
}

const binding::Export<stream> export_stream("attention_decode_sm90");

}  // namespace
}  // namespace hpc::attention::decode
