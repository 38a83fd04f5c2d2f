#include "attention/forward/sm90/kernel.cuh"

template void hpc::attention::sm90::forward_at<hpc::fp16, 256>(const Context&,
                                                               const ForwardParams&);
