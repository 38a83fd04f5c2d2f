// What the kernels with an fp32 output have in common: their arguments, and a block's walk over its
// tiles. It is the part of a job that `Ring::feed` asks for.
#pragma once

#include "gemm/wide/sm90/epilogue.cuh"
#include "tile/sm90/block.cuh"
#include "tile/sm90/patch_walk.cuh"
#include "tile/split_sum.cuh"

namespace hpc::sm90 {

template <int kElementBytes>
struct WideArguments {
  using Source = BasicTileSource<kElementBytes>;

  Source a_source, b_source;  // Unset for a gathered factor.
  WideFactor a, b;
  Scheduler scheduler;
  ProductSize size;
  WideOutput output;
  SplitSums splits;

  static WideArguments of(const WideParams& params) {
    const auto& [batch, m, n, k] = params.size;
    const Tiling& tiling = params.tiling;
    require(tiling.splits <= SplitSums::kMaxParts + 1, "a sum in at most 33 parts");
    const Scheduler scheduler(params.size, tiling, Source::kSide);
    const int slabs =
        (tiling.splits - 1) * scheduler.part_stride() * (tiling.tile_m / WidePiece::kRows);
    const auto source = [&](const WideFactor& factor, auto... rest) {
      return factor.gathered ? Source() : Source(factor.matrices(), params.size.batch, rest...);
    };
    return {
        source(params.a, m, k, tiling.tile_m, tiling.cluster_n),
        source(params.b, n, k, tiling.tile_n, tiling.cluster_m, params.method == WideMethod::kTf32),
        params.a,
        params.b,
        scheduler,
        params.size,
        WideOutput(params),
        {params.partials, slabs, WidePiece::kRows * tiling.tile_n}};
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

  // Takes a warp's part of a sum. Once that is whole, it calls `store(epilogue)`.
  template <class Store>
  __device__ __forceinline__ void conclude(const Work& work, float (&sums)[kColumns / 2],
                                           WidePiece& piece, int warp, Store store) const {
    constexpr int kWarps = kRows / WidePiece::kRows;
    const int first_row = warp * WidePiece::kRows;
    if (work.row + first_row >= arguments_.size.m) return;
    if (first_row + WidePiece::kRows <= work.skipped_rows) return;
    if (work.partial >= 0) return arguments_.splits.publish(sums, work.partial * kWarps + warp);
    if (work.gathered >= 0) {
      const Scheduler& scheduler = arguments_.scheduler;
      arguments_.splits.gather(sums, work.gathered * kWarps + warp,
                               scheduler.part_stride() * kWarps, scheduler.tiling().splits - 1);
    }
    const WideOutput& output = arguments_.output;
    store(WideWarpEpilogue<kColumns>(output, output.sink(work, kRows, kColumns), piece, warp));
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
