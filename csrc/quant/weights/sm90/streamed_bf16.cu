#include "quant/weights/sm90/streamed.cuh"

template void hpc::quant::weights::streamed_product<hpc::bf16>(const Context&,
                                                               const StreamedParams&);
