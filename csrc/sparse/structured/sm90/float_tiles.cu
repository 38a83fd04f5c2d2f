#include "sparse/structured/sm90/tiles.cuh"

template void hpc::sparse24::tiles_product<float>(const Context&, const TilesParams&);
