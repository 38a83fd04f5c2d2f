// A head's tiles of queries give the deltas and the gradient of q. Then its tiles of keys make the
// scores again, transposed, for the other two. So every sum is whole in one warpgroup's registers,
// and shared memory mostly has room for the next head. Otherwise that waits in L2.
#include "attention/short/row_deltas.cuh"
#include "attention/short/sm90/head_block.cuh"
#include "attention/slopes.cuh"

namespace hpc::attention::sm90::whole_head {
namespace {

struct Arguments {
  HeadsMap maps[4];
  BackwardCall call;
};

template <int kWidth>
struct Statistics {
  static constexpr int kRows = ceil_div(kWidth, kTileRows) * kTileRows;
  float offsets[kRows];
  float deltas[kRows];  // At first, only what the gradient of `lse` adds.

  // For a whole warp.
  __device__ __forceinline__ void load(const BackwardCall& call, int batch, int head) {
    const AttentionSize& size = call.forward.size;
    const int64_t first = Sequence::whole(size, batch).statistic(size, head, 0);
#pragma unroll 4
    for (int band = 0; band < kRows; band += kWarpSize) {
      const int row = band + threadIdx.x % kWarpSize;
      const bool exists = row < size.queries;
      offsets[row] =
          RowStatistics::offset_of(exists ? __ldg(call.forward.lse + first + row) : -INFINITY);
      deltas[row] = exists && call.lse_grad ? -__ldg(call.lse_grad + first + row) : 0.0f;
    }
  }
};

template <int kWidth>
struct Shared {
  static constexpr int kStages = kWidth > 208 ? 1 : kWidth > 128 ? 2 : 3;
  Stage<kWidth, 4> stages[kStages];
  char overrun[(Statistics<kWidth>::kRows - kWidth) * kBoxBytes + 16];
  Statistics<kWidth> statistics[kStages];
  PipelineBarriers loaded, summed;
};

template <class T, int kWidth>
struct HeadGradients {
  static constexpr int kCount = kWidth / 2;
  // Then the registers hold only one step at a time.
  static constexpr bool kIsCramped = kWidth > 208;
  const BackwardCall& call;
  const Stage<kWidth, 4>& stage;
  Statistics<kWidth>& statistics;
  const Sequence sequence;
  const int head;
  const Turns<kGroups>& turns;
  Pipeline &loaded, &summed;
  const Scoring& scoring = call.forward.scoring;

  static __device__ __forceinline__ int warp_row(int first) {
    return first + threadIdx.x / kWarpSize % 4 * 16;
  }

  static __device__ __forceinline__ float value(const HeldOperand<kWidth>& held, int i) {
    const float2 pair = unpack_pair<T>(held.words[i / 2]);
    return i % 2 ? pair.y : pair.x;
  }

  __device__ __forceinline__ void start_dots(float (&products)[kCount], Tensor own, int first,
                                             Tensor partners) const {
    start_product<T, kDepth>(products, stage.tile(own, first),
                             stage.template whole<false>(partners), false);
  }

  __device__ __forceinline__ void start_sums(float (&sums)[kDepth / 2],
                                             HeldOperand<kWidth>& factors, Tensor rows) const {
    pin(factors.words);
    start_product<T, kWidth>(sums, factors, stage.template whole<true>(rows), false);
  }

  // `offsets(i)` and `deltas(i)` give those of the values i and i + 1.
  template <class Offsets>
  __device__ __forceinline__ void weigh(const float (&scores)[kCount], HeldOperand<kWidth>& weights,
                                        Offsets offsets) const {
    const Slopes<false> rule(scoring);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = offsets(i);
      weights.words[i / 2] = pack_pair<T>(rule.weight(scores[i], pair.x, 0.0f),
                                          rule.weight(scores[i + 1], pair.y, 0.0f));
    }
    pin(weights.words);
  }

  template <class Deltas>
  __device__ __forceinline__ void turn_into_slopes(HeldOperand<kWidth>& weights,
                                                   const float (&grads)[kCount],
                                                   Deltas deltas) const {
    const Slopes<false> rule(scoring);
    pin(weights.words);
#pragma unroll
    for (int i = 0; i < kCount; i += 2) {
      const float2 pair = deltas(i);
      weights.words[i / 2] = pack_pair<T>(rule.slope(value(weights, i), grads[i], pair.x),
                                          rule.slope(value(weights, i + 1), grads[i + 1], pair.y));
    }
  }

  __device__ __forceinline__ void store(const float (&sums)[kDepth / 2], float factor,
                                        const Heads& target, int row, int rows, int depth) const {
    store_rows<T>(sums, {factor, factor}, target, target.offset(sequence.batch, head, row),
                  rows - row, depth);
  }

  __device__ __forceinline__ void of_queries(int first) const {
    const AttentionSize& size = call.forward.size;
    const int row = warp_row(first) + lane_row(), rows_left = size.queries - row;
    const auto by_row = [](float2 pair) {
      return [=](int i) { return float2{of_row(pair, i), of_row(pair, i)}; };
    };
    float products[kCount], sums[kDepth / 2];
    HeldOperand<kWidth> weights;
    turns.await();
    start_dots(products, kQ, first, kK);
    const float2 offsets{statistics.offsets[row], statistics.offsets[row + 8]};
    await_sums(products);
    hide_unseen(products, scoring.band, sequence, warp_row(first));
    weigh(products, weights, by_row(offsets));
    if constexpr (kIsCramped) hold_order(loaded);
    start_dots(products, kGrad, first, kV);
    turns.pass();
    await_sums(products);
    float2 deltas = sum_rows<kCount>([&](int i) { return value(weights, i) * products[i]; });
    deltas = {deltas.x + statistics.deltas[row], deltas.y + statistics.deltas[row + 8]};
    turn_into_slopes(weights, products, by_row(deltas));
    start_sums(sums, weights, kK);
    __syncwarp();
    store_deltas(statistics.deltas, row, deltas, rows_left);
    store_deltas(call.deltas, sequence.statistic(size, head, row), deltas, rows_left);
    await_sums(sums);
    store(sums, scoring.scale, call.q_grad, row, size.queries, size.depth);
  }

  __device__ __forceinline__ void of_keys(int first) const {
    const AttentionSize& size = call.forward.size;
    const int key = warp_row(first) + lane_row();
    const auto by_column = [](const float* values) {
      return [=](int i) {
        return *reinterpret_cast<const float2*>(values + lane_column() + column_of(i));
      };
    };
    float products[kCount], v_sums[kDepth / 2], k_sums[kDepth / 2];
    HeldOperand<kWidth> weights;
    turns.await();
    start_dots(products, kK, first, kQ);
    await_sums(products);
    if (hides_any(scoring.band))
      hide_outside_band<true>(products, scoring.band, sequence, {0, 0, warp_row(first)});
    weigh(products, weights, by_column(statistics.offsets));
    turns.pass();
    summed.await_full();
    start_sums(v_sums, weights, kGrad);
    if constexpr (!kIsCramped) start_dots(products, kV, first, kGrad);
    cute::warpgroup_wait<!kIsCramped>();
    pin(v_sums);
    store(v_sums, 1.0f, call.v_grad, key, size.keys, size.value_depth);
    if constexpr (kIsCramped) {
      hold_order(loaded);
      start_dots(products, kV, first, kGrad);
    }
    await_sums(products);
    if constexpr (kIsCramped) hold_order(loaded);
    turn_into_slopes(weights, products, by_column(statistics.deltas));
    start_sums(k_sums, weights, kQ);
    await_sums(k_sums);
    store(k_sums, scoring.scale, call.k_grad, key, size.keys, size.depth);
  }
};

// For a whole warp, after its writes to the stage.
__device__ __forceinline__ void mark_full(Pipeline& ring) {
  __syncwarp();
  if (leads_warp()) cutlass::arch::ClusterBarrier::arrive(ring.full_barrier());
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    whole_head_backward_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = block_memory<Shared<kWidth>>();
  const BackwardCall& call = arguments.call;
  const AttentionSize& size = call.forward.size;
  const int warp = uniform(threadIdx.x / kWarpSize);
  Pipeline loaded(shared.loaded, Shared<kWidth>::kStages, 1);
  Pipeline summed(shared.summed, Shared<kWidth>::kStages, 1);
  summed.prepare(warp - 2, kConsumerWarps, 1);
  loaded.initialize(warp, 2, kConsumerWarps);
  const auto produce = [&] {
    for_own_heads(size, [&](int batch, int head) {
      if (leads_warp()) {
        auto& stage = shared.stages[loaded.stage()];
        if (Shared<kWidth>::kStages == 1) stage.prefetch(arguments.maps, batch, head);
        stage.load(arguments.maps, loaded, batch, head);
      }
      __syncwarp();
      shared.statistics[loaded.stage()].load(call, batch, head);
      mark_full(loaded);
      loaded.advance();
    });
  };
  const auto consume = [&] {
    const Turns<kGroups> turns(warp / 4);
    unsigned turn = 0;
    for_own_heads(size, [&](int batch, int head) {
      const HeadGradients<T, kWidth> gradients{call,
                                               shared.stages[loaded.stage()],
                                               shared.statistics[loaded.stage()],
                                               Sequence::whole(size, batch),
                                               head,
                                               turns,
                                               loaded,
                                               summed};
      loaded.await_full();
      for_own_tiles(size.queries, warp, turn, [&](int first) { gradients.of_queries(first); });
      mark_full(summed);
      for_own_tiles(size.keys, warp, turn, [&](int first) { gradients.of_keys(first); });
      summed.advance();
      __syncwarp();
      release(loaded);
    });
  };
  take_roles(warp, produce, consume);
}

}  // namespace

void backward(const Context& context, const Params<BackwardCall>& params) {
  const AttentionCall& call = params.call.forward;
  const int width = params.tiling.width, depth = call.size.depth,
            value_depth = call.size.value_depth;
  const Arguments arguments{{HeadsMap::of_queries(call, call.q, depth, width),
                             HeadsMap::of_keys(call, call.k, depth, width),
                             HeadsMap::of_keys(call, call.v, value_depth, width),
                             HeadsMap::of_queries(call, params.call.grad, value_depth, width)},
                            params.call};
  dispatch_half(call.dtype, [&]<class T>() {
    dispatch_value<80, 128, 160, 208, 256>(width, [&]<int kWidth>() {
      launch<whole_head_backward_kernel<T, kWidth>>(
          context, {params.tiling.blocks, kThreads, sizeof(Shared<kWidth>)}, arguments);
    });
  });
}

}  // namespace hpc::attention::sm90::whole_head
