// Of the four producer warps, one finds the tiles, one thread of another loads the weights through
// the copy engine, and two gather the tokens with cp.async, which that engine cannot do.
#include "gemm/gated/sm90/job.cuh"
#include "moe/sm90/gate_up.h"
#include "tile/group_walk.cuh"
#include "tile/sm90/work_queue.cuh"

namespace hpc::sm90 {
namespace {

struct GateUpArguments {
  TileSource gate_up;
  Groups groups;
  GateUpParams params;
};

struct ExpertTile {
  int expert, row, end, column, steps;
};

template <class T, int kSide>
class GateUpJob : public GatedJob<GateUpJob<T, kSide>, T, kSide, kSide> {
  using Base = GatedJob<GateUpJob, T, kSide, kSide>;
  using typename Base::JobRing;
  using Queue = WorkQueue<ExpertTile>;
  static constexpr int kGatherWarps = 2, kLoader = 2, kPlanner = 3;
  static constexpr int kGatherers = kGatherWarps * kWarpSize;

 public:
  using Arguments = GateUpArguments;
  using Work = ExpertTile;
  static constexpr int kProducerWarps = 4, kArrivals = kGatherers + 1;

  struct Shared {
    typename Base::Scratch scratch;
    Queue::Shared queue;
  };

  __device__ GateUpJob(const Arguments& arguments, Shared& shared)
      : Base(arguments.params.output, shared.scratch),
        arguments_(arguments),
        queue_(shared.queue) {}

  __device__ __forceinline__ int stages() const { return params_.tiling.stages; }
  __device__ __forceinline__ int cluster_size() const { return 1; }

  __device__ __forceinline__ void prepare(int producer) {
    if (producer == kLoader) arguments_.gate_up.prefetch_map();
    if (producer == kPlanner && cute::elect_one_sync()) {
      queue_.initialize(Base::kConsumerWarps + kProducerWarps - 1);
    }
  }

  __device__ __forceinline__ bool first(Work& work) {
    await_prior_kernels();
    return next(work);
  }

  __device__ __forceinline__ bool next(Work& work) { return queue_.take(work); }

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer < kGatherWarps) gather(ring);
    if (producer == kLoader && cute::elect_one_sync()) load_weights(ring);
    if (producer == kPlanner) plan();
  }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    body.template operator()<Activation::kSilu>();
  }

  __device__ __forceinline__ ProductSize extent(const Work& work) const {
    return {1, work.end, params_.inner, params_.hidden};
  }

 private:
  __device__ __forceinline__ void plan() {
    GroupWalk walk(arguments_.groups, false);
    const int columns = ceil_div(params_.inner, kSide);
    const int steps = ceil_div(params_.hidden, kSquareSide);
    int tile = blockIdx.x - gridDim.x;
    await_prior_kernels();
    queue_.fill([&](Work& work) {
      Slice slice;
      if (!find_slice<kSide>(walk, tile += gridDim.x, columns, 1, slice)) return false;
      // A tile that would cross the edge moves back, and stores some of the same bits again.
      const int column = min(slice.column * kSide, max(params_.inner - kSide, 0));
      work = {slice.group, slice.start, slice.end, column, steps};
      return true;
    });
  }

  __device__ __forceinline__ void load_weights(JobRing& ring) {
    const CacheHint hint =
        params_.tiling.reads_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    const TileSource& source = arguments_.gate_up;
    queue_.read_alone();
    ring.feed(*this, [&](const Work& work) {
      const auto fill = [&](auto load) {
        ring.fill(0, 2 * source.tile_bytes(), 0, work.steps,
                  [&](char* stage, uint64_t* full, int k) {
                    load(stage + Base::kGateOffset, full, k);
                    load(stage + Base::kUpOffset, full, k, params_.inner);
                  });
      };
      source.stream<kSquareSide>(work.expert, work.column, {}, fill, hint);
    });
  }

  // Eight threads take a row's packs. Rows past the expert's last are left as they are: they only
  // reach sums that are not stored.
  __device__ __forceinline__ void gather(JobRing& ring) {
    constexpr int kRowPacks = kBoxBytes / sizeof(Pack<T>), kRowStep = kGatherers / kRowPacks;
    static_assert(kRowStep == 8, "a thread's rows must share one swizzle");
    const int first_row = threadIdx.x % kGatherers / kRowPacks, pack = threadIdx.x % kRowPacks;
    const int offset = first_row * kBoxBytes + (pack ^ first_row) * sizeof(Pack<T>);
    const uint32_t row_bytes = params_.hidden * sizeof(T);
    ring.feed(*this, [&](const Work& work) {
      const int* own_tokens = params_.order.tokens() + work.row + first_row;
      const int rows = work.end - work.row - first_row;
      uint32_t tokens[kSide / kRowStep];
#pragma unroll
      for (int i = 0; i < kSide / kRowStep; ++i) {
        tokens[i] = i * kRowStep < rows ? own_tokens[i * kRowStep] : 0;
      }
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, ring.advance()) {
        const uint32_t along = step * kBoxBytes + pack * sizeof(Pack<T>);
        const bool is_inside = along < row_bytes;
        const char* column = static_cast<const char*>(params_.x) + (is_inside ? along : 0);
        const uint32_t target = cute::cast_smem_ptr_to_uint(ring.memory()) + offset;
        ring.await_empty();
#pragma unroll
        for (int i = 0; i < kSide / kRowStep; ++i) {
          copy_pack_if(i * kRowStep < rows, target + i * kRowStep * kBoxBytes, column, tokens[i],
                       row_bytes, is_inside);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(ring.full_barrier());
      }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  // Writes zeros unless `reads`. The address is made here, or the compiler would keep every row's.
  static __device__ __forceinline__ void copy_pack_if(bool wanted, uint32_t target,
                                                      const char* column, uint32_t row,
                                                      uint32_t row_bytes, bool reads) {
    asm volatile(
        "{ .reg .pred p, zeros; .reg .b64 source; setp.ne.b32 p, %0, 0; setp.eq.b32 zeros, %5, 0;\n"
        "mad.wide.u32 source, %3, %4, %2;\n"
        "@p cp.async.cg.shared.global.L2::256B [%1], [source], 16, zeros; }" ::"r"(int{wanted}),
        "r"(target), "l"(column), "r"(row), "r"(row_bytes), "r"(int{reads})
        : "memory");
  }

  const Arguments& arguments_;
  const GateUpParams& params_ = arguments_.params;
  Queue queue_;
};

}  // namespace

void moe_gate_up(const Context& context, const GateUpParams& params) {
  const ExpertOrder& order = params.order;
  const GateUpTiling& tiling = params.tiling;
  const GateUpArguments arguments{{params.gate_up, order.experts, 2 * params.inner, params.hidden,
                                   std::min(tiling.side, params.inner), 1},
                                  {order.ends(), order.experts, order.slots},
                                  params};
  dispatch_half(params.dtype, [&]<class T>() {
    dispatch_value<64, 128>(tiling.side, [&]<int kSide>() {
      launch_blocks<GateUpJob<T, kSide>>(context, tiling.blocks, 1, tiling.stages, arguments);
    });
  });
}

}  // namespace hpc::sm90
