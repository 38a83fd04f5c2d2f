#include "attention/decode/sm90/streamed_kernel.cuh"
#include "attention/decode/sm90/team_kernel.cuh"

namespace hpc::attention::decode {

template void decode_in_teams_as<bf16>(const Context&, const DecodeParams&);
template void decode_streamed_as<bf16>(const Context&, const DecodeParams&);

}  // namespace hpc::attention::decode
