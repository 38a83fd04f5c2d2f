#include "gemm/pipelined/tiles.cuh"

template void hpc::sm80::pipelined_in<hpc::bf16>(const Context&, const PipelinedParams&);
