#include "gemm/sm90/kernel.cuh"

template void hpc::sm90::gemm_in<hpc::bf16>(const Context&, const GemmParams&);
