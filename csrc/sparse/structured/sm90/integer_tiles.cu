#include "sparse/structured/sm90/tiles.cuh"

template void hpc::sparse24::tiles_product<uint32_t>(const Context&, const TilesParams&);
