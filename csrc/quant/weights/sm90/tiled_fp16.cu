#include "quant/weights/sm90/tiled.cuh"

template void hpc::weights::tiled_product<hpc::fp16>(const Context&, const TiledParams&);
