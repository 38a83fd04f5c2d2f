#include "quant/eight/sm90/tiles.cuh"

namespace hpc::eight {

template <>
void tiles_in<Summing::kPromoted>(const Context& context, const TilesParams& params) {
  constexpr Summing kP = Summing::kPromoted;
  switch (params.tiling.tile_n + params.variant) {
    case 64: return launch_tiles<kP, 64, Pieces{64, 1, false}>(context, params);
    case 128: return launch_tiles<kP, 128, Pieces{128, 1, false}>(context, params);
    case 129: return launch_tiles<kP, 128, Pieces{64, 2, true}>(context, params);
    case 192: return launch_tiles<kP, 192, Pieces{192, 1, false}>(context, params);
    case 256: return launch_tiles<kP, 256, Pieces{128, 1, true}>(context, params);
    case 257: return launch_tiles<kP, 256, Pieces{64, 2, true}>(context, params);
    case 258: return launch_tiles<kP, 256, Pieces{128, 1, false}>(context, params);
  }
  require(false, "variant");
}

}  // namespace hpc::eight
