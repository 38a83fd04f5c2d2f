// 16-bit factors with an fp32 output, as a job of the Hopper block.
#pragma once

#include "gemm/wide/sm90/walk.cuh"

namespace hpc::sm90 {

// fp32 sums leave no registers to wait in, so a tile is stored at once and nothing is left to
// drain.
struct NothingPending {
  static constexpr int kPieces = 0;
  int warp;

  __device__ void request_bias(const Work&) const {}
  __device__ void aim_at(const Work&) const {}
  __device__ bool is_pending() const { return false; }
  __device__ bool has_whole_packs() const { return false; }
  template <Activation kKind>
  __device__ void drain(int) const {}
  __device__ void flush() const {}
};

template <class T, int kTileM, int kTileN>
class HalfJob : public BlockShape<T, kTileM, kTileN>, public WideWalk<2, kTileM, kTileN> {
  using Shape = BlockShape<T, kTileM, kTileN>;
  using Walk = WideWalk<2, kTileM, kTileN>;
  using JobRing = Ring<Shape::kStageBytes>;
  using Walk::arguments_;

 public:
  struct Shared {
    WidePiece pieces[Shape::kConsumerWarps];
  };

  __device__ HalfJob(const WideArguments<2>& arguments, Shared& shared)
      : Walk(arguments), shared_(shared) {}

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer == 0 && cute::elect_one_sync()) this->template load_factor<true>(ring);
    if (producer == 1 && cute::elect_one_sync()) this->template load_factor<false>(ring);
  }

  template <class Body>
  __device__ __forceinline__ void with_majors(const Work&, Body body) const {
    with_flags(arguments_.a.k_major, arguments_.b.k_major, body);
  }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body) const {}

  __device__ __forceinline__ NothingPending epilogue(int warp) const { return {warp}; }

  __device__ __forceinline__ void finish(const Work& work, typename Shape::Sum& sum,
                                         NothingPending pending, JobRing&) const {
    const int warp = pending.warp;
    this->conclude(work, sum.values, shared_.pieces[warp], warp,
                   [&](auto epilogue) { epilogue.store(sum.values); });
  }

 private:
  Shared& shared_;
};

template <WideMethod kMethod>
void wide_product(const Context& context, const WideParams& params) {
  using T = std::conditional_t<kMethod == WideMethod::kBf16, bf16, fp16>;
  const Tiling& tiling = params.tiling;
  const auto arguments = WideArguments<2>::of(params);
  const auto launch_tiles = [&]<int kTileM, int kTileN>() {
    launch_blocks<HalfJob<T, kTileM, kTileN>>(
        context, tiling.clusters, arguments.scheduler.cluster_size(), tiling.stages, arguments);
  };
  if (tiling.tile_m == 64) {
    dispatch_value<64>(tiling.tile_n,
                       [&]<int kTileN>() { launch_tiles.template operator()<64, kTileN>(); });
  } else {
    dispatch_value<64, 128, 192, 256>(
        tiling.tile_n, [&]<int kTileN>() { launch_tiles.template operator()<128, kTileN>(); });
  }
}

}  // namespace hpc::sm90
