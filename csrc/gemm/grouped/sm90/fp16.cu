#include "gemm/grouped/sm90/kernel.cuh"

template void hpc::sm90::grouped_in<hpc::fp16>(const Context&, const GroupedParams&);
