#include "quant/eight/sm90/tiles.cuh"

namespace hpc::quant::eight {

template <>
void tiles_in<Summing::kPromoted>(const Context& context, const TilesParams& params) {
  dispatch_value<64, 128, 160, 192, 224, 256>(params.tiling.tile_n, [&]<int kTileN>() {
    launch_tiles<Summing::kPromoted, kTileN>(context, params);
  });
}

}  // namespace hpc::quant::eight
