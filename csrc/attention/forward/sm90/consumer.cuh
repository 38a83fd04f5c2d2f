// A warpgroup's 64 queries. In each step it starts two products, the next keys' scores and the last
// weights' values, and takes the softmax while they and the other warpgroups' run. The steps form
// one stream across tiles, so the tensor cores do not drain between them.
#pragma once

#include "attention/forward/sm90/block.cuh"
#include "attention/rows.cuh"

namespace hpc::attention::sm90 {

template <class Shape>
class Consumer {
  using T = typename Shape::T;
  static constexpr int kDepth = Shape::kDepth, kKeys = Shape::kKeys;

 public:
  __device__ Consumer(const ForwardArguments& arguments, typename Shape::Shared& shared,
                      Pipelines& rings, int warp, HeldOperand<kDepth>& queries, float (&scores)[kKeys / 2],
                      HeldOperand<kKeys>& weights, float (&sums)[kDepth / 2])
      : arguments_(arguments), call_(arguments.call), shared_(shared), rings_(rings), warp_(warp),
        queries_(queries), scores_(scores), weights_(weights), sums_(sums) {}

  __device__ __forceinline__ void run() {
    if (warp_ / 4 == Shape::kGroups - 1) pass_turn();
    if (!open_tile()) return;
    await_turn();
    start_scores();
    pass_turn();
    cute::warpgroup_wait<0>();
    weigh<true>();
    weights_.template round<T>(scores_);
    for (;;) {
      bool adds = false;
#pragma unroll 1
      for (; has_more_; adds = true) {
        start_both(adds);
        const bool moved = weigh<false>();
        await_values();
        if (moved) softmax_.correct(sums_);
        weights_.template round<T>(scores_);
      }
      const RunningSoftmax finished = softmax_;
      ++tile_index_;
      if (!open_tile()) {
        start_values(adds);
        await_values();
        store(finished);
        return;
      }
      start_both(adds);
      weigh<true>();
      await_values();
      weights_.template round<T>(scores_);
      store(finished);
    }
  }

 private:
  __device__ __forceinline__ const QueryTile& tile(int back = 0) const {
    return shared_.tiles[(tile_index_ - back) % Shape::kTileSlots];
  }

  // Warpgroups start their products in turn, so that one's softmax meets the others' products.
  __device__ __forceinline__ void await_turn() const {
    asm volatile("bar.sync %0, 256;" ::"r"(1 + warp_ / 4) : "memory");
  }

  __device__ __forceinline__ void pass_turn() const {
    const int next = warp_ / 4 == Shape::kGroups - 1 ? 0 : warp_ / 4 + 1;
    asm volatile("bar.arrive %0, 256;" ::"r"(1 + next) : "memory");
  }

  static __device__ __forceinline__ void release(Pipeline& ring) {
    ring.advance();
    ring.release_previous();
  }

  __device__ __forceinline__ bool open_tile() {
    rings_.queries.await_full();
    const QueryTile own = tile();
    // Shuffled values are known to be the same in the whole warp.
    if (__shfl_sync(kFullWarp, own.sequence.queries, 0) == 0) return false;
    if constexpr (Shape::kHoldsQueries) {
      queries_.template load<Shape::kRows>(shared_.queries[0], 16 * warp_);
    }
    walk_ = Shape::walk(call_.scoring, own);
    const int row = own.first + 16 * warp_;
    clear_ = own.sequence.keys_seen(call_.scoring.band, row + 15, row);
    clear_.end -= kKeys;
    return true;
  }

  __device__ __forceinline__ void start_scores() {
    rings_.keys.await_full();
    const auto keys =
        Operand<kKeys, false>::at(shared_.keys).moved(Shape::kKeyBytes, rings_.keys.stage());
    if constexpr (Shape::kHoldsQueries) {
      start_product<T, kDepth>(scores_, queries_, keys, false);
    } else {
      auto queries = Operand<Shape::kRows, false>::at(shared_.queries).moved(64 * kBoxBytes, warp_ / 4);
      if (Shape::kQueryStages > 1) queries = queries.moved(Shape::kQueryBytes, rings_.queries.stage());
      start_product<T, kDepth>(scores_, queries, keys, false);
    }
  }

  __device__ __forceinline__ void start_values(bool adds) {
    rings_.values.await_full();
    const auto values =
        Operand<kKeys, true>::at(shared_.values).moved(Shape::kKeyBytes, rings_.values.stage());
    start_product<T, kKeys>(sums_, weights_, values, adds);
  }

  // Returns once the scores are there.
  __device__ __forceinline__ void start_both(bool adds) {
    pin(sums_);
    pin(weights_.words);
    await_turn();
    start_scores();
    start_values(adds);
    pass_turn();
    cute::warpgroup_wait<1>();
  }

  __device__ __forceinline__ void await_values() {
    cute::warpgroup_wait<0>();
    pin(sums_);
    pin(weights_.words);
    release(rings_.values);
  }

  template <bool kFirst>
  __device__ __forceinline__ bool weigh() {
    pin(scores_);
    release(rings_.keys);
    const Scoring& scoring = call_.scoring;
    const int key = walk_.position();
    const bool is_altered = walk_.is_altered();
    has_more_ = walk_.advance(Shape::states(scoring, tile()));
    // Held queries have been read once their first product is done.
    if (Shape::kHoldsQueries ? kFirst : !has_more_) release(rings_.queries);
    const auto place = [&] { return ScorePlace{tile().head, tile().first + 16 * warp_, key}; };
    if constexpr (Shape::kGeneral) {
      scale_and_cap<T>(scores_, scoring);
      if (is_altered && scoring.mask.kind != MaskKind::kNone) {
        add_mask<T>(scores_, scoring.mask, tile().sequence, place());
      }
    }
    if (key < clear_.begin || key > clear_.end) {
      hide_outside_band(scores_, scoring.band, tile().sequence, place());
    }
    const bool moved =
        softmax_.template weigh<kFirst, Shape::kPolynomialStep>(scores_, unit() * kLog2E);
    if (Shape::kGeneral && arguments_.dropout.is_on()) {
      drop(scores_, arguments_.dropout, tile().sequence.batch, place());
    }
    pin(scores_);
    return moved;
  }

  // A plain kernel leaves the scale to the exponential.
  __device__ __forceinline__ float unit() const {
    return Shape::kGeneral ? 1.0f : call_.scoring.scale;
  }

  __device__ __forceinline__ void store(const RunningSoftmax& softmax) const {
    const QueryTile own = tile(1);
    const Sequence& sequence = own.sequence;
    const int row = own.first + 16 * warp_ + lane_row();
    const auto [upper, lower] = close_rows(call_, softmax, unit(), own.head,
                                           sequence.statistic(call_.size, own.head, row),
                                           sequence.queries - row);
    T* out = call_.out.template row<T>(sequence.batch, own.head, sequence.query_start + row);
    const int depth = call_.size.value_depth;
    store_row<0>(sums_, upper, out, row < sequence.queries ? depth : 0);
    store_row<1>(sums_, lower, out + 8 * call_.out.row_stride, row + 8 < sequence.queries ? depth : 0);
  }

  const ForwardArguments& arguments_;
  const AttentionCall& call_;
  typename Shape::Shared& shared_;
  Pipelines& rings_;
  const int warp_;
  unsigned tile_index_ = 0;
  typename Shape::Walk walk_;
  bool has_more_;
  Range clear_;  // The first and last positions of the walk at which the band hides nothing.
  RunningSoftmax softmax_;
  HeldOperand<kDepth>& queries_;
  float (&scores_)[kKeys / 2];
  HeldOperand<kKeys>& weights_;
  float (&sums_)[kDepth / 2];
};

template <class Shape>
__device__ __forceinline__ void consume(const ForwardArguments& arguments,
                                        typename Shape::Shared& shared, Pipelines& rings, int warp) {
  // As members they would make an object so large that the compiler keeps it in memory.
  HeldOperand<Shape::kDepth> queries;
  HeldOperand<Shape::kKeys> weights;
  float scores[Shape::kKeys / 2], sums[Shape::kDepth / 2];
  Consumer<Shape>(arguments, shared, rings, warp, queries, scores, weights, sums).run();
}

}  // namespace hpc::attention::sm90
