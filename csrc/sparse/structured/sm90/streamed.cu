// The kernel for few tokens, or few tiles. A block streams one range of K for one or two slabs,
// and the blocks of a cluster add up their ranges.
#include "core/launch.cuh"
#include "gemm/thin/grid.cuh"
#include "sparse/structured/sm90/stages.cuh"
#include "tile/sm90/cluster_sum.cuh"

namespace hpc::sparse24 {
namespace {

// They load the weight, x, and the channels' terms.
constexpr int kProducerWarps = 3;
// Up to this many tokens, the inbox has memory of its own, and can be open from the start.
constexpr int kTokensOfOwnInbox = 32;
// The next kernel may start this many steps before the end.
constexpr int kNoticeSteps = 12;

struct StreamedArguments {
  Stages stages;
  thin::Grid grid;
  StreamedParams params;
  int line, inbox_at;
};

// The stages follow, and the finished tile takes their place.
struct alignas(1024) StreamedShared {
  StagedEnd end;
  sm90::PipelineBarriers ring;
  uint64_t inbox;
};

__device__ __forceinline__ void load_weight(const StreamedArguments& arguments, Pipeline& ring,
                                            char* start, const Span& span) {
  const Product& product = arguments.params.product;
  SlabStream values(product, product.values, kSlabBytes, span);
  SlabStream metadata(product, product.metadata, arguments.stages.slab_metadata_bytes, span);
  const int ahead = span.token ? 0 : min(arguments.params.prefetched_steps, span.steps);
#pragma unroll 1
  for (int step = 0; step < ahead; ++step) {
    values.prefetch_next();
    metadata.prefetch_next();
  }
  using enum sm90::CacheHint;
  await_prior_kernels(false);
  fill_weight<false>(ring, arguments.stages, start, product, span, {},
                     arguments.params.evicts_weight ? EVICT_FIRST : EVICT_NORMAL);
}

// For all threads. Each keeps to one run of channels.
template <class Sum>
__device__ __forceinline__ void finish(const StreamedArguments& arguments, const thin::Piece& piece,
                                       const StagedEnd& end, const ClusterSum& cluster) {
  const Product& product = arguments.params.product;
  const int run_bits = arguments.grid.cut().tile_rows > kSlabRows ? 4 : 3;
  const int column = (threadIdx.x & (1 << run_bits) - 1) * kRunLength;
  const int lines = column < piece.rows ? cluster.own_lines() : 0;
  const int first_line = threadIdx.x >> run_bits, line_step = blockDim.x >> run_bits;
  const int first_token = piece.token + cluster.first_line(), n = product.size.n;
  const bool is_plain = product.out_type <= Type::kFp16 && !product.residual &&
                        product.activation == Activation::kNone && n % kRunLength == 0;
  const auto sums_of = [&](int line) {
    const int first = (line * arguments.line + column) / 4;
    std::conditional_t<std::is_integral_v<Sum>, uint4, float4> quads[2];
    cluster.sum({first, first + 1}, quads);
    return bits_as<Pack<Sum, kRunLength>>(quads);
  };
  cluster.exchange();
  if (!is_plain) {
#pragma unroll 1
    for (int line = first_line; line < lines; line += line_step) {
      end.finish(product, piece.batch, first_token + line, piece.row, column, sums_of(line));
    }
    return;
  }
  using Run = Pack<float, kRunLength>;
  const Run alpha = Run::load(end.alpha + column), bias = Run::load(end.bias + column);
  uint16_t* out = static_cast<uint16_t*>(product.out) + piece.row + column +
                  (int64_t{piece.batch} * product.size.m + first_token) * n;
  const auto store_all = [&]<class T>() {
#pragma unroll 1
    for (int line = first_line; line < lines; line += line_step) {
      const auto sums = sums_of(line);
      const auto run =
          Pack<T>::from([&](int i) { return fmaf(as_float(sums.words[i]), alpha[i], bias[i]); });
      __stwb(reinterpret_cast<uint4*>(out + int64_t{line} * n), bits_as<uint4>(run));
    }
  };
  if (product.out_type == Type::kBf16) return store_all.template operator()<bf16>();
  store_all.template operator()<fp16>();
}

template <class Sum, int kTokens>
__global__ void __launch_bounds__((2 * kGroupWarps + kProducerWarps) * kWarpSize,
                                  kTokens > 64 ? 1 : 2)
    streamed_kernel(const __grid_constant__ StreamedArguments arguments) {
  extern __shared__ __align__(1024) char streamed_shared[];
  const int warp = __shfl_sync(kFullWarp, threadIdx.x / kWarpSize, 0);
  const int consumer_warps = blockDim.x / kWarpSize - kProducerWarps;
  const int producer = warp - consumer_warps;
  if (producer == 1) arguments.stages.x.prefetch_map();
  const Product& product = arguments.params.product;
  const thin::Piece piece = arguments.grid.piece(blockIdx.x);
  const Span span{piece.batch,      piece.row,  piece.token, ceil_div(piece.rows, kSlabRows),
                  piece.first_step, piece.steps};
  auto& shared = *reinterpret_cast<StreamedShared*>(streamed_shared);
  char* start = streamed_shared + sizeof(shared);
  Pipeline ring(shared.ring, arguments.params.stages, 1, piece.rank);
  ring.initialize(warp, kArrivals, consumer_warps);
  const ClusterSum cluster({reinterpret_cast<float4*>(start),
                            reinterpret_cast<float4*>(start + arguments.inbox_at), &shared.inbox},
                           arguments.grid.cut().cluster, piece.rank, piece.tokens,
                           arguments.line / 4);
  if (kTokens <= kTokensOfOwnInbox || producer >= 0) cluster.open();

  if (producer < 0) {
    Sum sums[1][kTokens / 2];
    const int admitting_step = max(piece.steps - kNoticeSteps, 0) / 2 * 2;
    await_prior_kernels(false);
    // A warpgroup past the last slab repeats it, and nobody reads its sums.
    sum_steps(product.type, sums, ring, arguments.stages, start,
              min(warp / kGroupWarps, span.slabs - 1), piece.steps, [&](int step) {
                if (step == admitting_step) admit_next_kernel();
              });
    if (kTokens > kTokensOfOwnInbox) cluster.open();
    // The other warps may still be reading the stages.
    asm volatile("bar.sync 1, %0;" ::"r"(consumer_warps * kWarpSize) : "memory");
    StagedEnd::stage(reinterpret_cast<Sum*>(start) + 16 * warp, arguments.line, sums[0]);
  } else {
    if (producer == 0 && cute::elect_one_sync()) load_weight(arguments, ring, start, span);
    __syncwarp();
    await_prior_kernels(false);
    if (producer == 1 && cute::elect_one_sync()) fill_x(ring, arguments.stages, start, span, {});
    if (producer == 2) {
#pragma unroll 1
      for (int i = threadIdx.x % kWarpSize; i < span.slabs * kSlabRows; i += kWarpSize) {
        shared.end.load(product, piece.batch, piece.row, i);
      }
    }
    __syncwarp();
    admit_next_kernel();
  }

  finish<Sum>(arguments, piece, shared.end, cluster);
}

}  // namespace

void streamed_product(const Context& context, const StreamedParams& params) {
  const thin::Cut& cut = params.cut;
  const int rows = cut.tile_rows, tokens = cut.tile_tokens;
  require(rows == kSlabRows || rows == 2 * kSlabRows, "one or two slabs");
  require(params.stages >= 2 && params.stages <= sm90::kMaxStages, "from 2 to 12 stages");
  const Stages stages(params.product, rows, tokens, 1);
  const int line = rows + 4, ring_bytes = params.stages * stages.bytes;
  const int tile_bytes = tokens * line * 4;
  const int inbox_bytes = (cut.cluster - 1) * ceil_div(tokens, cut.cluster) * line * 4;
  const int inbox_at = tokens <= kTokensOfOwnInbox ? std::max(ring_bytes, tile_bytes) : tile_bytes;
  const StreamedArguments arguments{
      stages, {params.product.size, cut, kStepWords}, params, line, inbox_at};
  const LaunchShape shape{
      arguments.grid.blocks(), (rows / 16 + kProducerWarps) * kWarpSize,
      int{sizeof(StreamedShared)} + std::max(ring_bytes, inbox_at + inbox_bytes), cut.cluster};
  dispatch_value<16, 32, 64, 128>(tokens, [&]<int kTokens>() {
    if (params.product.type == Type::kInt8) {
      launch<streamed_kernel<uint32_t, kTokens>>(context, shape, arguments);
    } else {
      launch<streamed_kernel<float, kTokens>>(context, shape, arguments);
    }
  });
}

}  // namespace hpc::sparse24
