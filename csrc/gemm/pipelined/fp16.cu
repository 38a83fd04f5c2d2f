#include "gemm/pipelined/tiles.cuh"

template void hpc::sm80::pipelined_in<hpc::fp16>(const Context&, const PipelinedParams&);
