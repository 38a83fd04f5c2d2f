#include "gemm/wide/sm90/half.cuh"

template void hpc::sm90::wide_product<hpc::sm90::WideMethod::kFp16>(const Context&,
                                                                    const WideParams&);
