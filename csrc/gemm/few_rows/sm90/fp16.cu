#include "gemm/few_rows/sm90/kernel.cuh"

template void hpc::thin::few_rows_in<hpc::fp16>(const Context&, const FewRowsParams&);
