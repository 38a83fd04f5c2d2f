#include "attention/short/sm90/head_block.cuh"
#include "attention/softmax.cuh"

namespace hpc::attention::sm90::whole_head {
namespace {

struct Arguments {
  HeadsMap maps[3];
  AttentionCall call;
};

template <int kWidth>
struct Shared {
  static constexpr int kStages = std::min<int>(kTileRoom / sizeof(Stage<kWidth, 3>), 4);
  Stage<kWidth, 3> stages[kStages];
  PipelineBarriers barriers;
};

template <class T, int kWidth>
__device__ __forceinline__ void attend(const AttentionCall& call, const Stage<kWidth, 3>& stage,
                                       int batch, int head, int first,
                                       const Turns<kGroups>& turns) {
  const Sequence sequence = Sequence::whole(call.size, batch);
  const int warp_row = first + threadIdx.x / kWarpSize % 4 * 16, row = warp_row + lane_row();
  float scores[kWidth / 2], sums[kDepth / 2];
  turns.await();
  start_product<T, kDepth>(scores, stage.tile(kQ, first), stage.template whole<false>(kK), false);
  await_sums(scores);
  hide_unseen(scores, call.scoring.band, sequence, warp_row);
  RunningSoftmax softmax;
  softmax.weigh<true>(scores, call.scoring.scale * kLog2E);
  HeldOperand<kWidth> weights;
  weights.template round<T>(scores);
  pin(weights.words);
  turns.pass();
  start_product<T, kWidth>(sums, weights, stage.template whole<true>(kV), false);
  const int rows_left = sequence.queries - row;
  const float2 factors = close_rows(call, softmax, call.scoring.scale, head,
                                    sequence.statistic(call.size, head, row), rows_left);
  await_sums(sums);
  store_rows<T>(sums, factors, call.out, call.out.offset(batch, head, row), rows_left,
                call.size.value_depth);
}

template <class T, int kWidth>
__global__ void __launch_bounds__(kThreads, 1)
    whole_head_forward_kernel(const __grid_constant__ Arguments arguments) {
  auto& shared = block_memory<Shared<kWidth>>();
  const AttentionCall& call = arguments.call;
  const int warp = uniform(threadIdx.x / kWarpSize);
  Pipeline ring(shared.barriers, Shared<kWidth>::kStages, 1);
  ring.initialize(warp, 1, kConsumerWarps);
  const auto produce = [&] {
    if (!leads_warp()) return;
    for_own_heads(call.size, [&](int batch, int head) {
      shared.stages[ring.stage()].load(arguments.maps, ring, batch, head);
      ring.advance();
    });
  };
  const auto consume = [&] {
    const Turns<kGroups> turns(warp / 4);
    unsigned turn = 0;
    for_own_heads(call.size, [&](int batch, int head) {
      ring.await_full();
      for_own_tiles(call.size.queries, warp, turn, [&](int first) {
        attend<T>(call, shared.stages[ring.stage()], batch, head, first, turns);
      });
      release(ring);
    });
  };
  take_roles(warp, produce, consume);
}

}  // namespace

void forward(const Context& context, const Params<AttentionCall>& params) {
  const AttentionCall& call = params.call;
  const int width = params.tiling.width;
  const Arguments arguments{{HeadsMap::of_queries(call, call.q, call.size.depth, width),
                             HeadsMap::of_keys(call, call.k, call.size.depth, width),
                             HeadsMap::of_keys(call, call.v, call.size.value_depth, width)},
                            call};
  dispatch_half(call.dtype, [&]<class T>() {
    dispatch_value<80, 128, 160, 208, 256>(width, [&]<int kWidth>() {
      launch<whole_head_forward_kernel<T, kWidth>>(
          context, {params.tiling.blocks, kThreads, sizeof(Shared<kWidth>)}, arguments);
    });
  });
}

}  // namespace hpc::attention::sm90::whole_head
