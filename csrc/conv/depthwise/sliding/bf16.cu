#include "conv/depthwise/sliding/launch.cuh"

template void hpc::conv::depthwise::slide_as<hpc::bf16>(const Context&, const Tiled<Strips>&);
