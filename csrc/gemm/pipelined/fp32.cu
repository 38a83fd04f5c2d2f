#include "gemm/pipelined/tiles.cuh"

template void hpc::sm80::pipelined_in<float>(const Context&, const PipelinedParams&);
