#include "attention/portable/kernels.cuh"

template struct hpc::attention::portable::Kernels<hpc::fp16, 96>;
