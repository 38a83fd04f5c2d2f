#include "attention/decode/kernel.cuh"

template void hpc::attention::decode::decode_as<float>(const Context&, const DecodeParams&);
