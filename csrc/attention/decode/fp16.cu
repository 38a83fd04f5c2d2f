#include "attention/decode/kernel.cuh"

template void hpc::attention::decode::decode_as<hpc::fp16>(const Context&, const DecodeParams&);
