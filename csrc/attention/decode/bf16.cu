#include "attention/decode/kernel.cuh"

template void hpc::attention::decode::decode_as<hpc::bf16>(const Context&, const DecodeParams&);
