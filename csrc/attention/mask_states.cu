#include "attention/mask.cuh"
#include "attention/mask_states.h"
#include "core/launch.cuh"

namespace hpc::attention {
namespace {

constexpr int kWarps = 8;

// A warp for each block.
template <class M>
__global__ void __launch_bounds__(kWarps* kWarpSize)
    mask_states_kernel(MaskStatesParams params, int64_t blocks) {
  constexpr int kRowLanes = kMaskBlock / kPackSize<M>, kRowStep = kWarpSize / kRowLanes;
  const auto& [mask, batch, heads, rows, keys] = params;
  const int lane = threadIdx.x % kWarpSize;
  const int columns = ceil_div(keys, kMaskBlock), bands = ceil_div(rows, kMaskBlock);
  const int64_t block = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarpSize;
  const int column = block % columns, band = block / columns % bands;
  const int plane = block / columns / bands;
  const int key = column * kMaskBlock + lane % kRowLanes * kPackSize<M>;
  await_prior_kernels();
  if (block >= blocks) return;
  bool visible = false, altered = false;
#pragma unroll 8
  for (int step = 0; step < kMaskBlock; step += kRowStep) {
    const int row = min(band * kMaskBlock + step + lane / kRowLanes, rows - 1);
    const M* line = mask.values.template row<M>(plane / heads, plane % heads, row);
    const auto pack = Pack<M>::load(line + (key < keys ? key : 0));
#pragma unroll
    for (int j = 0; j < kPackSize<M>; ++j) {
      const float addend = mask_addend<M>(pack[j]);
      visible |= key + j < keys && addend != -INFINITY;
      altered |= key + j < keys && addend != 0.0f;
    }
  }
  const int state = __reduce_or_sync(kFullWarp, visible * kVisible | altered * kAltered);
  if (lane == 0)
    mask.states.template row<uint8_t>(plane / heads, plane % heads, band)[column] = state;
}

}  // namespace

void find_mask_states(const Context& context, const MaskStatesParams& params) {
  const int64_t blocks = int64_t{params.batch} * params.heads * ceil_div(params.rows, kMaskBlock) *
                         ceil_div(params.keys, kMaskBlock);
  const LaunchShape shape{ceil_div(blocks, kWarps), kWarps * kWarpSize};
  dispatch_value<MaskKind::kBoolean, MaskKind::kBf16, MaskKind::kFp16, MaskKind::kFp32>(
      params.mask.kind, [&]<MaskKind kKind>() {
        launch<mask_states_kernel<MaskValue<kKind>>>(context, shape, params, blocks);
      });
}

}  // namespace hpc::attention
