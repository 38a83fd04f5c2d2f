#include "conv/depthwise/sliding/launch.cuh"

template void hpc::conv::depthwise::slide_as<float>(const Context&, const Tiled<Strips>&);
