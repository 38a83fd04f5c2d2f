// A list of products as a job of the Hopper block.
#include "gemm/foreach/list.h"
#include "tile/sm90/block.cuh"
#include "tile/sm90/epilogue.cuh"

namespace hpc::list {
namespace {

using namespace sm90;

// So many descriptions fit in the 32 KB that a kernel's parameters may take.
constexpr int kCapacity = 60;

struct Target {
  void* out;
  int m, n, steps;
  int tiles_across;
};

struct ListArguments {
  TileIndex<kCapacity> index;
  Target targets[kCapacity];
  TileSource factors[kCapacity][2];
};

template <class T, int kTileM, int kTileN>
class ListJob : public BlockShape<T, kTileM, kTileN> {
  using Shape = BlockShape<T, kTileM, kTileN>;
  using JobRing = Ring<Shape::kStageBytes>;

 public:
  static constexpr int kStages = 192 * 1024 / Shape::kStageBytes;
  using Arguments = ListArguments;
  struct Shared {
    WarpScratch<kTileN> scratch[Shape::kConsumerWarps];
  };
  struct Work : hpc::Work {
    int member;
  };

  // The dense epilogue reads its output and sizes from the job, where they change with the tile.
  struct ListEpilogue : WarpEpilogue<T, kTileN> {
    ListJob& job;

    __device__ __forceinline__ void aim_at(const Work& work) {
      const Target& target = job.arguments_.targets[work.member];
      job.epilogue_.out = target.out;
      job.size_ = {1, target.m, target.n};
      WarpEpilogue<T, kTileN>::aim_at(work);
    }
  };

  __device__ ListJob(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ __forceinline__ int stages() const { return kStages; }
  __device__ __forceinline__ int cluster_size() const { return 1; }
  __device__ __forceinline__ void prepare(int) const {}

  __device__ __forceinline__ bool first(Work& work) {
    next(work);
    arguments_.factors[work.member][threadIdx.x / kWarpSize % 2].prefetch_map();
    await_prior_kernels();
    return true;
  }

  // Every other wave is dealt backward, which evens out tiles that get ever shorter.
  __device__ __forceinline__ bool next(Work& work) {
    const int tile = wave_ * gridDim.x + (wave_ % 2 ? gridDim.x - 1 - blockIdx.x : blockIdx.x);
    ++wave_;
    if (tile >= arguments_.index.tiles()) return false;
    const int member = arguments_.index.member_of(tile);
    const Target& target = arguments_.targets[member];
    const unsigned own = tile - arguments_.index.starts[member], down = own / target.tiles_across;
    work = {{.row = start_inside(down, kTileM, target.m),
             .column = start_inside(own - down * target.tiles_across, kTileN, target.n),
             .steps = target.steps,
             .partial = -1},
            member};
    return true;
  }

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer == 0 && cute::elect_one_sync()) load_factor<true>(ring);
    if (producer == 1 && cute::elect_one_sync()) load_factor<false>(ring);
  }

  template <class Body>
  __device__ __forceinline__ void with_majors(const Work& work, Body body) const {
    const auto& [a, b] = arguments_.factors[work.member];
    with_flags(a.k_major(), b.k_major(), body);
  }

  template <class Body>
  __device__ __forceinline__ void with_activation(Body body) const {
    body.template operator()<Activation::kNone>();
  }

  __device__ __forceinline__ ListEpilogue epilogue(int warp) {
    return {{epilogue_, size_, shared_.scratch[warp], warp}, *this};
  }

  __device__ __forceinline__ void finish(const Work&, typename Shape::Sum& sum,
                                         ListEpilogue& epilogue, JobRing&) const {
    epilogue.capture(sum);
  }

 private:
  // Loads past an edge are slow, so a tile that would cross one moves back, to a 16-byte boundary.
  static __device__ __forceinline__ int start_inside(int tile, int side, int size) {
    return min(tile * side, (max(size - side, 0) + 7) & ~7);
  }

  template <bool kIsA>
  __device__ __forceinline__ void load_factor(JobRing& ring) {
    ring.feed(*this, [&](const Work& work) {
      const TileSource& source = arguments_.factors[work.member][!kIsA];
      source.stream<kIsA ? kTileM : kTileN>(0, kIsA ? work.row : work.column, {}, [&](auto load) {
        ring.fill(kIsA ? 0 : Shape::kABytes, source.tile_bytes(), 0, work.steps, load);
      });
    });
  }

  const Arguments& arguments_;
  Shared& shared_;
  Epilogue epilogue_{.alpha = 1.0f};
  ProductSize size_{};
  int wave_ = 0;
};

TileSource source_of(const void* data, const Order& order, int rows, int depth, int tile_rows) {
  return {{data, {order.stride, 0, order.k_major}}, 1, rows, depth, tile_rows, 1};
}

template <class T, int kTileM, int kTileN>
void launch_list(const Context& context, const Params& params) {
  using Job = ListJob<T, kTileM, kTileN>;
  in_launches<kCapacity>(params, [&](std::span<const Member> members, const auto& index) {
    typename Job::Arguments arguments{index};
    for (int i = 0; i < index.count; ++i) {
      const auto& [out, a, b, size] = members[i];
      arguments.targets[i] = {out, size.m, size.n, ceil_div(size.k, kSquareSide),
                              ceil_div(size.n, kTileN)};
      arguments.factors[i][0] = source_of(a, size.a, size.m, size.k, kTileM);
      arguments.factors[i][1] = source_of(b, size.b, size.n, size.k, kTileN);
    }
    launch_blocks<Job>(context, std::min(index.tiles(), params.most_blocks), 1, Job::kStages,
                       arguments);
  });
}

}  // namespace

void multiply_sm90(const Context& context, const Params& params) {
  dispatch_half(params.dtype, [&]<class T>() {
    dispatch_value<64, 128, 256>(params.tile_n, [&]<int kTileN>() {
      launch_list<T, std::min(kTileN, 128), kTileN>(context, params);
    });
  });
}

}  // namespace hpc::list
