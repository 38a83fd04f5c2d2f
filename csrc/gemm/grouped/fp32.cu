#include "gemm/grouped/job.cuh"

template void hpc::sm80::grouped_in<float>(const Context&, const GroupedParams&);
