#include "attention/portable/kernels.cuh"

template struct hpc::attention::portable::Kernels<hpc::bf16, 128>;
