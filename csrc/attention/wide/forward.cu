#include "attention/wide/block.cuh"

namespace hpc::attention::wide {
namespace {

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResident)
    forward_kernel(const __grid_constant__ AttentionCall call,
                   const __grid_constant__ Schedule schedule,
                   const __grid_constant__ Dropout dropout) {
  await_prior_kernels();
  Tile tile;
  if (!schedule.deal(blockIdx.x, 0, tile)) return;
  const Sequence& sequence = tile.sequence;
  typename B::Held queries;
  const auto hold = [&] { B::hold(queries, 0, query_lines(call.q, tile, call.size.depth)); };
  typename B::Sums sums = {};
  ExactSoftmax softmax;
  typename B::Scores scores = {};
  const auto open = [&](const auto& values) {
    B::template score<false>(scores, queries, 0, &values);
  };
  stream_keys<B, 0>(
      call, tile, hold, open, [&](ScorePlace place, bool is_altered, const auto& keys) {
        B::join(scores, 0);
        make_scores<false>(scores, call.scoring, sequence, place, is_altered);
        const float2 corrections = softmax.weigh(scores, kLog2E);
        if (dropout.is_on()) {
          drop<false>(scores, dropout, sequence.batch, place, [](float) { return 0.0f; });
        }
#pragma unroll
        for (int i = 0; i < B::kWidth / 2; ++i)
          sums[i] *= half_of(i) ? corrections.y : corrections.x;
        B::add(sums, scores, 1, &keys);
      });
  const int row = tile.first + B::row() + lane_row();
  const float2 factors =
      close_rows(call, softmax, 1.0f, tile.lane, sequence.statistic(call.size, tile.lane, row),
                 B::slab() ? 0 : sequence.queries - row);
  B::store(sums, factors, call.out, sequence.batch, tile.lane, sequence.query_start + tile.first,
           sequence.queries - tile.first, call.size.value_depth);
}

}  // namespace

void forward(const Context& context, const ForwardParams& params) {
  const auto offer = [&]<class... B>(B...) {
    return (B::template offer<forward_kernel<B>>(context, params.call, params.call, params.tiling,
                                                 params.pieces, false, params.call.size.heads) ||
            ...);
  };
  require(offer(Block<32, 4, 32, 1>(), Block<64, 4, 32, 1>(), Block<96, 8, 32, 1>(),
                Block<128, 8, 32, 1>(), Block<192, 8, 16, 1>(), Block<256, 8, 16, 1>()),
          "a configuration that was compiled");
}

}  // namespace hpc::attention::wide
