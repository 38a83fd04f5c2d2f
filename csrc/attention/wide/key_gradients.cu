// The gradients of k and v. A block holds keys, and streams the queries of each head of the group.
#include "attention/wide/backward.cuh"

namespace hpc::attention::wide {
namespace {

// Parts meet at multiples of kStep. An empty one starts past the rows, where nothing is visible.
template <int kStep>
__device__ __forceinline__ Range part_of(Range rows, int part, unsigned parts) {
  const int first = rows.begin - rows.begin % kStep;
  const int length = kStep * ceil_div<unsigned>(max(rows.end - first, 0), kStep * parts);
  return {first + part * length, min(first + (part + 1) * length, rows.end)};
}

template <class B>
__global__ void __launch_bounds__(B::kThreads, B::kResident)
    key_gradients_kernel(const __grid_constant__ BackwardCall call,
                         const __grid_constant__ Schedule schedule,
                         const __grid_constant__ Dropout dropout, Refined refined,
                         unsigned head_parts, unsigned row_parts) {
  await_prior_kernels();
  const AttentionCall& forward = call.forward;
  const AttentionSize& size = forward.size;
  const Scoring& scoring = forward.scoring;
  // Read again where they are needed, which frees registers.
  __shared__ Tile tile;
  __shared__ Range heads, own_rows;
  Tile dealt;
  if (!schedule.deal(blockIdx.x, 0, dealt)) return;
  if (threadIdx.x == 0) {
    const int count = size.heads / (size.kv_heads * head_parts),
              first = dealt.lane / row_parts * count;
    const int last_key = min(dealt.first + B::kRows, dealt.sequence.keys) - 1;
    const Range seeing = dealt.sequence.queries_seeing(scoring.band, dealt.first, last_key);
    own_rows = part_of<B::kStep>(seeing, dealt.lane % row_parts, row_parts);
    tile = dealt, heads = {first, first + (own_rows.begin < own_rows.end ? count : 0)};
  }
  __syncthreads();
  const Sequence& sequence = tile.sequence;
  const auto key_lines = [&](const Heads& source, int depth) {
    const int head = tile.lane / (head_parts * row_parts);
    const int count = heads.begin < heads.end ? sequence.keys - tile.first : 0;
    return Lines{source, sequence.batch, head, sequence.key_start + tile.first, count, depth};
  };
  const auto own_keys = [&] {
    return Range{tile.first, min(tile.first + B::kRows, sequence.keys)};
  };
  typename B::Held keys, values;
  B::hold(keys, 0, key_lines(forward.k, size.depth));
  B::hold(values, 1, key_lines(forward.v, size.value_depth));
  typename B::Sums key_sums = {}, value_sums = {};

#pragma unroll 1
  for (int head = heads.begin; head < heads.end; ++head) {
    const auto state = [&](Range rows) {
      return state_of(scoring.mask, sequence.batch, head, rows, own_keys());
    };
    TileWalk<B::kStep, true> walk(own_rows, state);
    typename B::Fetched queries, out_grads;
    float statistic;
    bool has_more = true;
    const auto count = [&] { return has_more ? sequence.queries - walk.position() : 0; };
    const auto fetch = [&](auto& packs, const Heads& source, int depth) {
      const int first = sequence.query_start + walk.position();
      B::fetch(packs, {source, sequence.batch, head, first, count(), depth});
    };
    const auto fetch_gradients = [&] {
      fetch(out_grads, call.grad, size.value_depth);
      // A thread has one of a row's three.
      const int kind = threadIdx.x / B::kStep, row = threadIdx.x % B::kStep;
      const float* all = StreamedStatistics<B::kStep>::source(refined, call.deltas, kind);
      const bool wanted = kind < 3 && row < count();
      statistic = wanted ? all[sequence.statistic(size, head, walk.position() + row)] : 0.0f;
    };
    fetch(queries, forward.q, size.depth);
    fetch_gradients();
    B::publish(queries, 0);
#pragma unroll 1
    while (has_more) {
      typename B::Scores scores, grads;
      __syncthreads();
      B::template score<true>(scores, keys, 0, &out_grads);
      if (threadIdx.x < 3 * B::kStep) {
        B::shared().statistics.values[threadIdx.x / B::kStep][threadIdx.x % B::kStep] = statistic;
      }
      __syncthreads();
      B::template score<true>(grads, values, 1);
      B::await_slabs();
      B::join(scores, 0);
      B::join(grads, 1);
      const ScorePlace place{head, walk.position(), tile.first + B::row()};
      make_scores<true>(scores, scoring, sequence, place, walk.is_altered());
      B::shared().statistics.template weigh<true>(scores, grads, 1.0f, scoring, dropout,
                                                  sequence.batch, place);
      // Only now are there registers for the next rows.
      has_more = walk.advance(state);
      fetch(queries, forward.q, size.depth);
      B::add(key_sums, grads, 0);
      __syncthreads();
      fetch_gradients();
      B::add(value_sums, scores, 1, &queries);
    }
  }
  const auto store = [&](const auto& sums, float factor, const Heads& target, int depth) {
    B::store(sums, {factor, factor}, target, sequence.batch, tile.lane,
             sequence.key_start + tile.first, sequence.keys - tile.first, depth);
  };
  store(key_sums, scoring.scale, call.k_grad, size.depth);
  store(value_sums, scoring.dropout.rescale, call.v_grad, size.value_depth);
}

}  // namespace

void key_gradients(const Context& context, const BackwardParams& params) {
  const int lanes = params.call.forward.size.kv_heads * params.head_parts * params.row_parts;
  offer_backward_blocks([&]<class... B>(B...) {
    return (B::template offer<key_gradients_kernel<B>>(
                context, params.call, params.call.forward, params.keys, params.pieces, true, lanes,
                params.refined, params.head_parts, params.row_parts) ||
            ...);
  });
}

}  // namespace hpc::attention::wide
