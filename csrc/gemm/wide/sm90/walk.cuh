// What the kernels with an fp32 output have in common: their arguments, and a block's walk over its
// tiles. It is the part of a job that `Ring::feed` asks for.
#pragma once

#include "gemm/wide/sm90/epilogue.cuh"
#include "tile/sm90/block.cuh"
#include "tile/sm90/patch_walk.cuh"

namespace hpc::sm90 {

template <int kElementBytes>
struct WideArguments {
  using Source = BasicTileSource<kElementBytes>;

  Source a_source, b_source;  // Unset for a gathered factor.
  WideFactor a, b;
  Scheduler scheduler;
  ProductSize size;
  WideOutput output;

  static WideArguments of(const WideParams& params) {
    const auto& [batch, m, n, k] = params.size;
    const Tiling& tiling = params.tiling;
    const auto source = [&](const WideFactor& factor, auto... rest) {
      return factor.gathered ? Source() : Source(factor.matrices(), params.size.batch, rest...);
    };
    return {
        source(params.a, m, k, tiling.tile_m, tiling.cluster_n),
        source(params.b, n, k, tiling.tile_n, tiling.cluster_m, params.method == WideMethod::kTf32),
        params.a,
        params.b,
        {params.size, tiling, Source::kSide},
        params.size,
        WideOutput(params)};
  }
};

template <int kElementBytes, int kRows, int kColumns>
class WideWalk : public PatchWalk {
 public:
  using Arguments = WideArguments<kElementBytes>;

  __device__ explicit WideWalk(const Arguments& arguments)
      : PatchWalk(arguments.scheduler), arguments_(arguments) {}

  __device__ __forceinline__ void prepare(int producer) const {
    if (producer == 0 && !arguments_.a.gathered) arguments_.a_source.prefetch_map();
    if (producer == 1 && !arguments_.b.gathered) arguments_.b_source.prefetch_map();
  }

  __device__ __forceinline__ Window window(const Work& work) const {
    const Scheduler& scheduler = arguments_.scheduler;
    return arguments_.output.window(work, scheduler.seat_of(blockIdx.x), scheduler.tiling(), kRows,
                                    kColumns);
  }

  // The whole life of the thread that loads a factor through the copy engine.
  template <bool kIsA, class JobRing>
  __device__ __forceinline__ void load_factor(JobRing& ring) {
    constexpr int kLines = kIsA ? kRows : kColumns;
    const auto& source = kIsA ? arguments_.a_source : arguments_.b_source;
    const Share share = kIsA ? a_share() : b_share();
    ring.feed(*this, [&](const Work& work) {
      source.template stream<kLines>(
          work.batch, kIsA ? work.row : work.column, share, [&](auto load) {
#pragma unroll 1
            for (int step = 0; step < work.steps; ++step, ring.advance()) {
              load(ring.memory() + (kIsA ? 0 : kRows * kBoxBytes),
                   ring.acquire(source.tile_bytes()),
                   (work.first_step + step) * Arguments::Source::kSide);
            }
          });
    });
  }

 protected:
  const Arguments& arguments_;
};

}  // namespace hpc::sm90
