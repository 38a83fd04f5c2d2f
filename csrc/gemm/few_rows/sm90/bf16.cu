#include "gemm/few_rows/sm90/kernel.cuh"

template void hpc::thin::few_rows_in<hpc::bf16>(const Context&, const FewRowsParams&);
