#include "attention/backward/sm90/kernel.cuh"

template void hpc::attention::sm90::backward_at<hpc::bf16, 64>(const Context&,
                                                               const BackwardParams&);
