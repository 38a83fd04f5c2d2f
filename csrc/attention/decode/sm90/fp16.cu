#include "attention/decode/sm90/kernel.cuh"

template void hpc::attention::decode::stream_as<hpc::fp16>(const Context&, const DecodeParams&);
