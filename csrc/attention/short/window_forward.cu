#include "attention/short/window_block.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::window {
namespace {

template <class Shape>
constexpr int kStageBytes = 3 * Shape::kTensorBytes;
template <class Shape>
constexpr int kResidentBlocks = Shape::kDepth > 64   ? 2
                                : Shape::kDepth > 32 ? 4
                                                     : 6 - Shape::kGeneral;

template <class Shape>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Shape>)
    window_forward_kernel(const __grid_constant__ AttentionCall call, Dropout dropout, int slices) {
  using T = typename Shape::T;
  const AttentionSize& size = call.size;
  const ScorePlace place = warp_place(size);
  const int row = place.row + lane_row(), rows_left = size.queries - row;
  const float unit = Shape::kGeneral ? 1.0f : call.scoring.scale;
  const auto load = [&](uint32_t stage, int batch) {
    Shape::fill_inputs(stage, call, batch, place.head);
  };
  const auto compute = [&](uint32_t stage, int batch) {
    if (place.row >= size.queries) return;
    const Sequence sequence = Sequence::whole(size, batch);
    float scores[1][kScores] = {}, sums[1][Shape::kDepth / 2] = {};
    Shape::make_scores(scores, stage, call, sequence, place);
    RunningSoftmax softmax;
    softmax.weigh<true>(scores[0], unit * kLog2E);
    if (Shape::kGeneral && dropout.is_on())
      drop<false>(scores[0], dropout, batch, place, [](float) { return 0.0f; });
    RoundedBand<kScores> weights[1];
    weights[0].round<T>(scores[0]);
    add_weighted_rows<T>(sums, weights, Shape::tensor(stage, 2));
    const float2 factors = close_rows(call, softmax, unit, place.head,
                                      sequence.statistic(size, place.head, row), rows_left);
    store_rows<T>(sums[0], factors, call.out, call.out.offset(batch, place.head, row), rows_left,
                  size.value_depth);
  };
  walk_batch<kStageBytes<Shape>>(block_memory(), size, slices, load, compute);
}

}  // namespace

void forward(const Context& context, const Params<AttentionCall>& params) {
  const AttentionCall& call = params.call;
  dispatch_shape(call.dtype, params.tiling, [&]<class Shape>(Shape) {
    launch<window_forward_kernel<Shape>>(context,
                                         launch_shape(call.size, params.tiling, kStageBytes<Shape>),
                                         call, Dropout(call), params.tiling.slices);
  });
}

}  // namespace hpc::attention::window
