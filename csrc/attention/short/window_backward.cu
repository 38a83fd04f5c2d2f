// A warp first has 16 queries, and leaves their weights and slopes in shared memory. Then it has 16
// keys, and reads those transposed.
#include "attention/short/row_deltas.cuh"
#include "attention/short/window_block.cuh"
#include "attention/slopes.cuh"

namespace hpc::attention::window {
namespace {

using Square = SharedRows<kSide>;
constexpr int kSquareBytes = kSide * Square::kRowBytes;

template <class Shape>
constexpr int kStageBytes = 4 * Shape::kTensorBytes;
template <class Shape>
constexpr int kResidentBlocks =
    Shape::kDepth > 64 ? 2 : (Shape::kDepth > 32 ? 3 : 4) - Shape::kGeneral;

__device__ __forceinline__ void store_band(Square target, int row,
                                           const RoundedBand<kScores>& band) {
  const uint32_t own = target.base + Square::offset(row + lane_row(), 0) + 2 * lane_column();
#pragma unroll
  for (int i = 0; i < kScores; i += 2) {
    const uint32_t address = (own ^ i / 4 * kPackBytes) + 8 * half_of(i) * Square::kRowBytes;
    asm volatile("st.shared.b32 [%0], %1;" ::"r"(address), "r"(band.squares[i / 8].words[i / 2 % 4])
                 : "memory");
  }
}

__device__ __forceinline__ RoundedBand<kScores> load_columns(Square source, int column) {
  const uint32_t own =
      Square::offset(threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
  RoundedBand<kScores> band;
#pragma unroll
  for (int i = 0; i < kSide / 16; ++i)
    band.squares[i] = load_matrices<true>(source.moved(own, 16 * i, column));
  return band;
}

template <class Shape>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Shape>)
    window_backward_kernel(const __grid_constant__ BackwardCall backward, Dropout dropout,
                           int slices) {
  using T = typename Shape::T;
  constexpr bool kGeneral = Shape::kGeneral;
  const AttentionCall& call = backward.forward;
  const AttentionSize& size = call.size;
  const ScorePlace place = warp_place(size);
  const int row = place.row + lane_row(), rows_left = size.queries - row;
  const Square all_weights{block_memory()}, all_slopes{block_memory() + kSquareBytes};
  const Slopes<kGeneral> rule(call.scoring);
  // The cap's derivatives, or else the sums for a bias's gradient: the two never come together. A
  // bias that the batch shares gets one atomic addition from each block.
  float extras[kScores] = {};
  const bool is_capped = kGeneral && call.scoring.softcap != 0.0f;

  const auto load = [&](uint32_t stage, int batch) {
    Shape::fill_inputs(stage, call, batch, place.head);
    Shape::fill(Shape::tensor(stage, 3), backward.grad, batch, place.head, size.queries,
                size.value_depth);
  };
  const auto compute = [&](uint32_t stage, int batch) {
    const Sequence sequence = Sequence::whole(size, batch);
    const int64_t statistic = sequence.statistic(size, place.head, row);
    const auto store_product = [&](const RoundedBand<kScores>& band, int tensor, float factor,
                                   const Heads& target, int rows, int depth) {
      float sums[1][Shape::kDepth / 2] = {};
      const RoundedBand<kScores> bands[1] = {band};
      add_weighted_rows<T>(sums, bands, Shape::tensor(stage, tensor));
      store_rows<T>(sums[0], {factor, factor}, target, target.offset(batch, place.head, row),
                    rows - row, depth);
    };
    const auto of = [&](const float* values, int below, float absent) {
      return values && below < rows_left ? values[statistic + below] : absent;
    };
    const float2 lse{of(call.lse, 0, -INFINITY), of(call.lse, 8, -INFINITY)};
    const float2 lse_grad{of(backward.lse_grad, 0, 0.0f), of(backward.lse_grad, 8, 0.0f)};
    const float2 peaks =
        kGeneral ? float2{of(call.peaks, 0, 0.0f), of(call.peaks, 8, 0.0f)} : float2{};

    float scores[1][kScores] = {}, grads[1][kScores] = {}, weights[kScores];
    Shape::make_scores(scores, stage, call, sequence, place);
    if (is_capped) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) extras[i] = rule.through_cap(scores[0][i]);
    }
    add_dot_products<T>(grads, Shape::tensor(stage, 3).from(place.row), Shape::tensor(stage, 2));
    const float2 offsets{RowStatistics::offset_of(lse.x), RowStatistics::offset_of(lse.y)};
#pragma unroll
    for (int i = 0; i < kScores; ++i)
      weights[i] = rule.weight(scores[0][i], of_row(offsets, i), of_row(peaks, i));
    if (kGeneral && dropout.is_on())
      drop<false>(weights, dropout, batch, place, [](float weight) { return -weight; });
    const auto kept = [&](int i) { return kGeneral && signbit(weights[i]) ? 0.0f : weights[i]; };
    const float rescale = kGeneral ? call.scoring.dropout.rescale : 1.0f;
    float2 deltas = sum_rows<kScores>([&](int i) { return kept(i) * grads[0][i]; });
    deltas = {deltas.x * rescale - lse_grad.x, deltas.y * rescale - lse_grad.y};
    store_deltas(backward.deltas, statistic, deltas, rows_left);

    float slopes[kScores];
#pragma unroll
    for (int i = 0; i < kScores; ++i) {
      slopes[i] = rule.slope(weights[i], grads[0][i], of_row(deltas, i));
      weights[i] = kept(i);
    }
    if (is_capped) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) slopes[i] *= extras[i];
    } else if (kGeneral && backward.mask_grad.data) {
#pragma unroll
      for (int i = 0; i < kScores; ++i) extras[i] += slopes[i];
      if (backward.mask_grad.batch_stride || batch + slices >= size.batch) {
        add_to_mask_gradient(extras, backward.mask_grad, sequence, place);
#pragma unroll
        for (float& sum : extras) sum = 0.0f;
      }
    }
    RoundedBand<kScores> band;
    band.round<T>(weights);
    store_band(all_weights, place.row, band);
    band.round<T>(slopes);
    store_band(all_slopes, place.row, band);
    const float scale = call.scoring.scale;
    store_product(band, 1, scale, backward.q_grad, size.queries, size.depth);
    __syncthreads();
    if (place.row >= size.keys) return;
    store_product(load_columns(all_weights, place.row), 3, rescale, backward.v_grad, size.keys,
                  size.value_depth);
    store_product(load_columns(all_slopes, place.row), 0, scale, backward.k_grad, size.keys,
                  size.depth);
  };
  walk_batch<kStageBytes<Shape>>(block_memory() + 2 * kSquareBytes, size, slices, load, compute);
}

}  // namespace

void backward(const Context& context, const Params<BackwardCall>& params) {
  const AttentionCall& call = params.call.forward;
  dispatch_shape(call.dtype, params.tiling, [&]<class Shape>(Shape) {
    launch<window_backward_kernel<Shape>>(
        context, launch_shape(call.size, params.tiling, kStageBytes<Shape>, 2 * kSquareBytes),
        params.call, Dropout(call), params.tiling.slices);
  });
}

}  // namespace hpc::attention::window
