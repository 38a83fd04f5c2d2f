#include "attention/decode/decode.h"
#include "binding/export.h"

namespace hpc::attention::decode {
namespace {

void in_teams(const Context& context, const DecodeParams& params) {
  dispatch_half(params.call.dtype, [&]<class T>() { decode_in_teams_as<T>(context, params); });
}

void streamed(const Context& context, const DecodeParams& params) {
  dispatch_half(params.call.dtype, [&]<class T>() { decode_streamed_as<T>(context, params); });
}

const binding::Export<in_teams> export_teams("attention_decode_teams");
const binding::Export<streamed> export_streamed("attention_decode_streamed");

}  // namespace
}  // namespace hpc::attention::decode
