#include "gemm/grouped/job.cuh"

template void hpc::sm80::grouped_in<hpc::fp16>(const Context&, const GroupedParams&);
