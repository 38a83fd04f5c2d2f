#include "quant/eight/sm90/tiles.cuh"

namespace hpc::quant::eight {

template <>
void tiles_in<Summing::kInteger>(const Context& context, const TilesParams& params) {
  dispatch_value<64, 128, 160, 192, 224, 256>(params.tiling.tile_n, [&]<int kTileN>() {
    launch_tiles<Summing::kInteger, kTileN>(context, params);
  });
}

template <>
void tiles_in<Summing::kFast>(const Context& context, const TilesParams& params) {
  dispatch_value<128, 256>(params.tiling.tile_n, [&]<int kTileN>() {
    launch_tiles<Summing::kFast, kTileN>(context, params);
  });
}

}  // namespace hpc::quant::eight
