// The persistent kernel for fp32 factors, which reach shared memory as they are, 32 of K a stage.
// Its warps are:
//
//   consumers    Two warpgroups, which each take 64 rows of A through registers, in either order.
//   converters   They rewrite B in place into what the tensor cores read, which is K-major.
//   loaders      A thread for each factor or, if the copy engine cannot serve both, all of them.
//
// A method, such as `SplitMethod`, has the arithmetic:
//
//   kTileN, kExtraBytes        The second is what a pair of stages needs besides the factors.
//   converts(b)                Whether the converter has work.
//   convert(row, stage, square)   Writes a lane's row of B.
//   Method(arguments, warp), multiply(feed, a, steps), sums, and store(work, epilogue).
#pragma once

#include "gemm/wide/sm90/squares.cuh"
#include "gemm/wide/sm90/walk.cuh"

namespace hpc::sm90 {

using FloatArguments = WideArguments<sizeof(float)>;

constexpr int kFloatTileM = 128;
constexpr int kGroupWarps = 4, kFloatConsumerWarps = 2 * kGroupWarps;

// The stages follow it, and then the method's extra bytes. hpc_ops/gemm/routes/wide knows the
// sizes.
struct alignas(1024) FloatShared {
  WidePiece pieces[kFloatConsumerWarps];
  PipelineBarriers barriers;
  uint64_t converted[kMaxStages];
};

// Shared addresses.
struct FloatStage {
  uint32_t a, b;
  uint32_t extra;  // Shared with a neighbour...
  int parity;      // ...from which this tells it apart.
};

// Starts adding the product of A, in registers, and a K-major B to a warpgroup's 64 x N sums.
template <class Element, int kValues>
__device__ __forceinline__ void multiply_registers(const uint32_t (&a)[4], TileAddress b,
                                                   float (&sums)[kValues], bool add) {
  using Shape = cute::tuple<cute::Int<64>, cute::Int<2 * kValues>, cute::Int<32 / sizeof(Element)>>;
  using Instruction = decltype(cute::SM90::GMMA::rs_op_selector<Element, Element, float, Shape>());
  [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
    Instruction::fma(a[0], a[1], a[2], a[3], b.descriptor(), sums[kIndex]...,
                     static_cast<cute::SM90::GMMA::ScaleOut>(add));
  }(std::make_index_sequence<kValues>());
}

__device__ __forceinline__ TileAddress tile_at(uint32_t address) {
  return TileAddress::of(__cvta_shared_to_generic(address));
}

template <class Method>
class FloatBlock : public WideWalk<sizeof(float), kFloatTileM, Method::kTileN> {
  static constexpr int kTileN = Method::kTileN;
  static constexpr int kStageBytes = (kFloatTileM + kTileN) * kBoxBytes;
  using Walk = WideWalk<sizeof(float), kFloatTileM, kTileN>;
  using Barrier = cutlass::arch::ClusterBarrier;
  using Walk::arguments_;
  // Of converters, and of loaders. The widest instruction does not compile for four warpgroups.
  static constexpr int kHelperWarps = kTileN > 128 ? kGroupWarps / 2 : kGroupWarps;

 public:
  static constexpr int kThreads = (kFloatConsumerWarps + 2 * kHelperWarps) * kWarpSize;

  static int shared_bytes(int stages) {
    return sizeof(FloatShared) + stages * kStageBytes + ceil_div(stages, 2) * Method::kExtraBytes;
  }

  __device__ FloatBlock(const FloatArguments& arguments, uint32_t shared)
      : Walk(arguments),
        shared_(*static_cast<FloatShared*>(__cvta_shared_to_generic(shared))),
        first_stage_(shared + sizeof(FloatShared)),
        ring_({shared_.barriers, this->stages(), this->cluster_size()}, &shared_ + 1) {}

  __device__ __forceinline__ void run(int warp) {
    constexpr int kFirstLoader = kFloatConsumerWarps + kHelperWarps;
    this->prepare(warp - kFirstLoader);
    if (warp == kFloatConsumerWarps && cute::elect_one_sync()) {
#pragma unroll
      for (uint64_t& barrier : shared_.converted) Barrier::init(&barrier, kHelperWarps);
    }
    const int copied = !arguments_.a.gathered + !arguments_.b.gathered;
    ring_.initialize(warp, copied + (gathers() ? kHelperWarps * kWarpSize : 0),
                     kFloatConsumerWarps);
    if (kHelperWarps < kGroupWarps && warp >= kFloatConsumerWarps) {
      cutlass::arch::warpgroup_reg_dealloc<72>();
      warp >= kFirstLoader ? load(warp - kFirstLoader) : convert(warp - kFloatConsumerWarps);
    } else if (kHelperWarps == kGroupWarps && warp >= kFirstLoader) {
      cutlass::arch::warpgroup_reg_dealloc<56>();
      load(warp - kFirstLoader);
    } else if (kHelperWarps == kGroupWarps && warp >= kFloatConsumerWarps) {
      cutlass::arch::warpgroup_reg_dealloc<72>();
      convert(warp - kFloatConsumerWarps);
    } else {
      cutlass::arch::warpgroup_reg_alloc < kHelperWarps<kGroupWarps ? 216 : 192>();
      consume(warp);
    }
  }

  // What a method's main loop calls.
  __device__ __forceinline__ FloatStage await_stage() const {
    Barrier::wait(&usable_[ring_.stage()], ring_.phase());
    return stage();
  }
  __device__ __forceinline__ Pipeline& ring() { return ring_; }

 private:
  __device__ __forceinline__ bool gathers() const {
    return arguments_.a.gathered || arguments_.b.gathered;
  }

  __device__ __forceinline__ FloatStage stage() const {
    const uint32_t index = ring_.stage(), a = first_stage_ + index * kStageBytes;
    const uint32_t extras = first_stage_ + this->stages() * kStageBytes;
    return {a, a + kFloatTileM * kBoxBytes, extras + index / 2 * Method::kExtraBytes,
            static_cast<int>(index % 2)};
  }

  __device__ __forceinline__ void load(int warp) {
    if (gathers()) return gather(warp);
    if (warp == 0 && cute::elect_one_sync()) this->template load_factor<true>(ring_);
    if (warp == 1 && cute::elect_one_sync()) this->template load_factor<false>(ring_);
  }

  // Blocks that gather are not in clusters.
  __device__ __forceinline__ void gather(int warp) {
    const ProductSize& size = arguments_.size;
    ring_.feed(*this, [&](const Work& work) {
      const int first_k = work.first_step * kFloatSide;
      Gatherer<kHelperWarps> a(arguments_.a, warp, work.batch, work.row, first_k);
      Gatherer<kHelperWarps> b(arguments_.b, warp, work.batch, work.column, first_k);
      const int a_rows = min(size.m - work.row, kFloatTileM),
                b_rows = min(size.n - work.column, kTileN);
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, ring_.advance()) {
        const int k = first_k + step * kFloatSide;
        ring_.await_empty();
        if (arguments_.a.gathered) {
          a.fetch(stage().a, a_rows, size.k - k);
        } else if (warp == kHelperWarps - 1) {
          copy_tile<kFloatTileM>(arguments_.a_source, 0, work.batch, work.row, k);
        }
        if (arguments_.b.gathered) {
          b.fetch(stage().b, b_rows, size.k - k);
        } else if (warp == kHelperWarps - 1) {
          copy_tile<kTileN>(arguments_.b_source, kFloatTileM * kBoxBytes, work.batch, work.column,
                            k);
        }
        cutlass::arch::cpasync_barrier_arrive_noinc(ring_.full_barrier());
      }
    });
    asm volatile("cp.async.wait_all;" ::: "memory");
  }

  template <int kLines>
  __device__ __forceinline__ void copy_tile(const FloatArguments::Source& source, int offset,
                                            int batch, int row, int k) {
    if (cute::elect_one_sync()) {
      source.stream<kLines>(batch, row, {}, [&](auto load) {
        load(ring_.memory() + offset, ring_.acquire(source.tile_bytes()), k);
      });
    }
    __syncwarp();
  }

  // The warps take B's squares in turn, across stages too.
  __device__ __forceinline__ void convert(int warp) {
    constexpr int kSquares = kTileN / kFloatSide;
    if (!Method::converts(arguments_.b)) return;
    const bool k_major = arguments_.b.k_major;
    int square = warp;
    Work work;
#pragma unroll 1
    for (bool found = this->first(work); found; found = this->next(work)) {
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, ring_.advance(), square -= kSquares) {
        ring_.await_full();
#pragma unroll 1
        for (; square < kSquares; square += kHelperWarps) {
          float row[kFloatSide];
          read_square(stage().b + square * kFloatSquareBytes, k_major, row);
          Method::convert(row, stage(), square);
        }
        cutlass::arch::fence_view_async_shared();
        __syncwarp();
        if (threadIdx.x % kWarpSize == 0) Barrier::arrive(&shared_.converted[ring_.stage()]);
      }
    }
  }

  __device__ __forceinline__ void consume(int warp) {
    usable_ = Method::converts(arguments_.b) ? shared_.converted : shared_.barriers.full;
    Method method(arguments_, warp);
    Work work;
#pragma unroll 1
    for (bool found = this->first(work); found; found = this->next(work)) {
      if (arguments_.a.k_major) {
        method.multiply(*this, Fragments<true>(warp), work.steps);
      } else {
        method.multiply(*this, Fragments<false>(warp), work.steps);
      }
      this->conclude(work, method.sums, shared_.pieces[warp], warp,
                     [&](auto epilogue) { method.store(work, epilogue); });
    }
  }

  FloatShared& shared_;
  const uint32_t first_stage_;
  Ring<kStageBytes> ring_;
  const uint64_t* usable_;  // The barriers that tell a consumer that it may read a stage.
};

template <class Method>
__global__ void __launch_bounds__(FloatBlock<Method>::kThreads, 1)
    float_kernel(const __grid_constant__ FloatArguments arguments) {
  extern __shared__ __align__(1024) char float_shared[];
  // A shuffled value is known to be the same in the whole warp, and is kept rather than redone.
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const uint32_t shared = __shfl_sync(kFullWarp, cute::cast_smem_ptr_to_uint(float_shared), 0);
  FloatBlock<Method>(arguments, shared).run(warp);
}

template <template <int> class Method, int... kTileNs>
void launch_floats(const Context& context, const WideParams& params) {
  const Tiling& tiling = params.tiling;
  require(tiling.stages >= 2 && tiling.stages <= kMaxStages, "from 2 to 12 stages");
  require(tiling.tile_m == kFloatTileM, "tiles of 128 rows");
  const auto arguments = FloatArguments::of(params);
  const int cluster = arguments.scheduler.cluster_size();
  dispatch_value<kTileNs...>(tiling.tile_n, [&]<int kTileN>() {
    const int shared_bytes = FloatBlock<Method<kTileN>>::shared_bytes(tiling.stages);
    launch<float_kernel<Method<kTileN>>>(
        context,
        {tiling.clusters * cluster, FloatBlock<Method<kTileN>>::kThreads, shared_bytes, cluster},
        arguments);
  });
}

}  // namespace hpc::sm90
