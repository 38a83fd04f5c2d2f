#include "quant/weights/sm90/tiled.cuh"

template void hpc::quant::weights::tiled_product<hpc::bf16>(const Context&, const TiledParams&);
