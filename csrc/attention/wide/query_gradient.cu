// The gradients of q and of the mask.
#include "attention/wide/backward.cuh"

namespace hpc::attention::wide {
namespace {

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResident)
    query_gradient_kernel(const __grid_constant__ BackwardCall call,
                          const __grid_constant__ Schedule schedule,
                          const __grid_constant__ Dropout dropout, Refined refined) {
  await_prior_kernels();
  // Read again where it is needed, which frees registers.
  __shared__ Tile tile;
  Tile dealt;
  if (!schedule.deal(blockIdx.x, 0, dealt)) return;
  if (threadIdx.x == 0) tile = dealt;
  __syncthreads();
  const AttentionCall& forward = call.forward;
  const Sequence& sequence = tile.sequence;
  const int row = tile.first + B::row() + lane_row();
  HeldStatistics statistics(forward, DeltaTensors::of(call), sequence, tile.lane, row);
  typename B::Held queries, out_grads;
  const auto hold = [&] {
    B::hold(queries, 0, query_lines(forward.q, tile, forward.size.depth));
    B::hold(out_grads, 1, query_lines(call.grad, tile, forward.size.value_depth));
  };
  typename B::Sums sums = {}, centres = {};
  typename B::Scores grads = {};
  const auto open = [&](const auto& keys) { B::template score<false>(grads, out_grads, 1, &keys); };
  stream_keys<B, 1>(forward, tile, hold, open,
                    [&](ScorePlace place, bool is_altered, const auto& values) {
                      typename B::Scores scores;
                      B::template score<false>(scores, queries, 0);
                      B::await_slabs();
                      B::join(scores, 0);
                      B::join(grads, 1);
                      make_scores<false>(scores, forward.scoring, sequence, place, is_altered);
                      typename B::Rough weights;
                      statistics.weigh<true>(scores, grads, weights.pairs(), 1.0f, forward.scoring,
                                             dropout, sequence.batch, place);
                      if (call.mask_grad.data && B::slab() == 0) {
                        add_to_mask_sums(grads, call.mask_grad, refined, sequence, place);
                      }
                      B::add_roughly(centres, weights, 0);
                      B::add(sums, grads, 0, &values);
                    });
  const float2 factors = statistics.close(sums, centres, forward, call.lse_grad, refined, tile.lane,
                                          sequence.statistic(forward.size, tile.lane, row),
                                          sequence.queries - row, B::slab() == 0);
  B::store(sums, factors, call.q_grad, sequence.batch, tile.lane, sequence.query_start + tile.first,
           sequence.queries - tile.first, forward.size.depth);
}

}  // namespace

void query_gradient(const Context& context, const BackwardParams& params) {
  offer_backward_blocks([&]<class... B>(B...) {
    return (B::template offer<query_gradient_kernel<B>>(
                context, params.call, params.call.forward, params.queries, params.pieces, false,
                params.call.forward.size.heads, params.refined) ||
            ...);
  });
}

}  // namespace hpc::attention::wide
