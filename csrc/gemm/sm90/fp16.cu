#include "gemm/sm90/kernel.cuh"

template void hpc::sm90::gemm_in<hpc::fp16>(const Context&, const GemmParams&);
