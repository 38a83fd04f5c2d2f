#include "gemm/grouped/job.cuh"

template void hpc::sm80::grouped_in<hpc::sm80::tf32>(const Context&, const GroupedParams&);
