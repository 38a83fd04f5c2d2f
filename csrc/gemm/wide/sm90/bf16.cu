#include "gemm/wide/sm90/half.cuh"

template void hpc::sm90::wide_product<hpc::sm90::WideMethod::kBf16>(const Context&,
                                                                    const WideParams&);
