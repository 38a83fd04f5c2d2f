#include "gemm/pipelined/tiles.cuh"

template void hpc::sm80::pipelined_in<hpc::sm80::tf32>(const Context&, const PipelinedParams&);
