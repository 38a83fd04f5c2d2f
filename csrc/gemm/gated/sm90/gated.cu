// One thread for each of x and the two weights feeds the pipeline through the copy engine.
#include "gemm/gated/sm90/gated.h"
#include "gemm/gated/sm90/job.cuh"
#include "tile/sm90/patch_walk.cuh"

namespace hpc::sm90 {
namespace {

constexpr int kSources = 3;

struct GatedArguments {
  TileSource sources[kSources];  // x, gate and up.
  Scheduler scheduler;
  ProductSize size;
  GatedOutput output;
};

template <class T, int kTileM, int kColumns>
class GatedLinearJob : public GatedJob<GatedLinearJob<T, kTileM, kColumns>, T, kTileM, kColumns>,
                       public PatchWalk {
  using Base = GatedJob<GatedLinearJob, T, kTileM, kColumns>;

 public:
  using Arguments = GatedArguments;
  using Shared = typename Base::Scratch;
  static constexpr int kProducerWarps = kSources, kArrivals = kSources;

  __device__ GatedLinearJob(const Arguments& arguments, Shared& shared)
      : Base(arguments.output, shared), PatchWalk(arguments.scheduler), arguments_(arguments) {}

  __device__ __forceinline__ void prepare(int producer) const {
    if (producer >= 0 && producer < kSources) arguments_.sources[producer].prefetch_map();
  }

  __device__ __forceinline__ void produce(int producer, typename Base::JobRing& ring) {
    if (producer >= kSources || !cute::elect_one_sync()) return;
    const TileSource& source = arguments_.sources[producer];
    const Share share = producer ? b_share() : a_share();
    const int offset = producer == 0 ? 0 : producer == 1 ? Base::kGateOffset : Base::kUpOffset;
    const bool reads_once =
        producer && arguments_.size.m <= kTileM * arguments_.scheduler.tiling().cluster_m;
    const CacheHint hint = reads_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    ring.feed(*this, [&](const Work& work) {
      const auto fill = [&](auto load) {
        ring.fill(offset, source.tile_bytes(), 0, work.steps, load);
      };
      source.stream<kSquareSide>(0, producer ? work.column : work.row, share, fill, hint);
    });
  }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    hpc::with_activation(arguments_.output.activation, [&]<Activation kKind>() {
      if constexpr (kKind != Activation::kNone) body.template operator()<kKind>();
    });
  }

  __device__ __forceinline__ ProductSize extent(const Work&) const { return arguments_.size; }

 private:
  const Arguments& arguments_;
};

// The up half of a weight whose first `rows` are gates.
Matrices rows_after(const Matrices& weight, int rows) {
  return {static_cast<const uint16_t*>(weight.data) + rows * weight.layout.stride, weight.layout};
}

}  // namespace

void gated_linear(const Context& context, const GatedParams& params) {
  const ProductSize& size = params.size;
  const Tiling& tiling = params.tiling;
  const Matrices up = params.up.data ? params.up : rows_after(params.gate, size.n);
  const GatedArguments arguments{{{params.x, 1, size.m, size.k, tiling.tile_m, tiling.cluster_n},
                                  {params.gate, 1, size.n, size.k, tiling.tile_n, tiling.cluster_m},
                                  {up, 1, size.n, size.k, tiling.tile_n, tiling.cluster_m}},
                                 {size, tiling, kSquareSide},
                                 size,
                                 params.output};
  dispatch_half(params.dtype, [&]<class T>() {
    const auto run = [&]<int kTileM, int kColumns>() {
      require(tiling.tile_m == kTileM && tiling.tile_n == kColumns, "a tile that was compiled");
      launch_blocks<GatedLinearJob<T, kTileM, kColumns>>(
          context, tiling.clusters, arguments.scheduler.cluster_size(), tiling.stages, arguments);
    };
    if (tiling.tile_m == 64) return run.template operator()<64, 64>();
    if (tiling.tile_n == 64) return run.template operator()<128, 64>();
    run.template operator()<128, 128>();
  });
}

}  // namespace hpc::sm90
