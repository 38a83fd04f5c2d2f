// The product on `mma.sp`, for every card. A warp sums one slab for some tokens. With few tokens,
// the warps of a block split K among them.
#include "core/launch.cuh"
#include "gemm/thin/grid.cuh"
#include "sparse/structured/ending.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::sparse24 {
namespace {

using sm80::Fragment;
constexpr int kWarps = 4, kThreads = kWarps * kWarpSize, kStages = 3;

// Adds a 16 x 8 product, 64 bytes of x deep: the step's first half or its second.
template <class T, int kHalf, class Sum>
__device__ __forceinline__ void multiply_add(Sum* sums, const Fragment& a, const Fragment& b,
                                             uint32_t places) {
#define HPC_SPARSE_MMA(form, kind, selector)                                                 \
  asm("mma.sp::ordered_metadata.sync.aligned." form                                          \
      " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9, %10, %11}, {%0, %1, %2, %3}, %12, %13;" \
      : kind(sums[0]), kind(sums[1]), kind(sums[2]), kind(sums[3])                           \
      : "r"(a.words[0]), "r"(a.words[1]), "r"(a.words[2]), "r"(a.words[3]), "r"(b.words[0]), \
        "r"(b.words[1]), "r"(b.words[2]), "r"(b.words[3]), "r"(places), "n"(selector))
  if constexpr (std::is_same_v<T, bf16>) {
    HPC_SPARSE_MMA("m16n8k32.row.col.f32.bf16.bf16.f32", "+f", kHalf);
  } else if constexpr (std::is_same_v<T, fp16>) {
    HPC_SPARSE_MMA("m16n8k32.row.col.f32.f16.f16.f32", "+f", kHalf);
  } else if constexpr (std::is_same_v<T, float>) {
    HPC_SPARSE_MMA("m16n8k16.row.col.f32.tf32.tf32.f32", "+f", kHalf);
  } else {
    HPC_SPARSE_MMA("m16n8k64.row.col.s32.s8.s8.s32", "+r", 0);
  }
#undef HPC_SPARSE_MMA
}

template <class T, int kTokens>
struct PortableBlock {
  static constexpr bool kIsInt8 = sizeof(T) == 1;
  using Sum = std::conditional_t<kIsInt8, uint32_t, float>;
  static constexpr int kSlabs = kTokens > 64 ? 2 : 1, kTokenWarps = kTokens > 16 ? 2 : 1;
  static constexpr int kSplits = kWarps / kSlabs / kTokenWarps;
  static constexpr int kRows = kSlabs * kSlabRows, kWarpTokens = kTokens / kTokenWarps;
  static constexpr int kMetadataBytes = metadata_bytes(kIsInt8);
  // A stage holds a step for each split: x, the values, and the metadata.
  static constexpr int kValuesAt = kTokens * kBoxBytes;
  static constexpr int kMetadataAt = kValuesAt + kSlabs * kSlabBytes;
  static constexpr int kStepBytes = kMetadataAt + kSlabs * kMetadataBytes;
  static constexpr int kLine = kRows + 4;
  static constexpr int kSharedBytes = kStages * kSplits * kStepBytes;
  static_assert(kSplits * kTokens * kLine * 4 <= kSharedBytes);
  using Sums = Sum[kSlabRows / 16][kWarpTokens / 2];

  const Product& product;
  const thin::Piece piece;
  char* const memory;
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int split = warp % kSplits, slab = warp / kSplits % kSlabs;
  const int first_token = warp / (kSplits * kSlabs) * kWarpTokens;

  __device__ __forceinline__ char* memory_of(int step) const {
    return memory + step % (kStages * kSplits) * kStepBytes;
  }

  template <int kBytes>
  __device__ __forceinline__ void copy_slabs(uint32_t target, const char* source, int step) const {
    source += product.slab_index(piece.batch, step, piece.row) * kBytes;
    const int bytes = ceil_div(piece.rows, kSlabRows) * kBytes;
#pragma unroll
    for (int first = 0; first < kSlabs * kBytes; first += kThreads * 16) {
      const int at = first + threadIdx.x * 16;
      sm80::copy_pack(target + at, source + at, true, at < bytes);
    }
  }

  __device__ __forceinline__ void load_stage(int first_step) const {
    const auto [stride, batch_stride, _] = product.x.layout;
    const int line = threadIdx.x / 8, pack = threadIdx.x % 8;
    const uint32_t* x = static_cast<const uint32_t*>(product.x.data) + piece.batch * batch_stride +
                        (piece.token + line) * stride;
#pragma unroll
    for (int step = first_step; step < first_step + kSplits; ++step) {
      if (step >= piece.steps) break;
      const uint32_t target = sm80::shared_address(memory_of(step));
      const int word = step * kStepWords + pack * 4;
      const bool exists = word < product.size.k;
#pragma unroll
      for (int first = 0; first < kTokens; first += kThreads / 8) {
        sm80::copy_pack(target + (first + line) * kBoxBytes + (pack ^ line % 8) * 16,
                        x + first * stride + (exists ? word : 0), exists,
                        first + line < piece.tokens);
      }
      copy_slabs<kSlabBytes>(target + kValuesAt, product.values, step);
      copy_slabs<kMetadataBytes>(target + kMetadataAt, product.metadata, step);
    }
    sm80::close_copy_group();
  }

  static __device__ __forceinline__ Fragment fragment(uint32_t line) {
    Fragment loaded = sm80::load_matrices<false>(line);
    if constexpr (std::is_same_v<T, float>) {
#pragma unroll
      for (uint32_t& word : loaded.words) word = sm80::rounded_to_tf32(word);
    }
    return loaded;
  }

  template <int kHalf>
  __device__ __forceinline__ void add_half(Sums& sums, const char* step) const {
    const uint32_t start = sm80::shared_address(step);
    const uint32_t values = start + kValuesAt + slab * kSlabBytes +
                            (2 * kHalf + lane / 16) * kChunkBytes + lane % 16 * 16;
    const uint32_t x =
        start + (first_token + lane % 8) * kBoxBytes + ((4 * kHalf + lane / 8) ^ lane % 8) * 16;
    const uint32_t* metadata =
        reinterpret_cast<const uint32_t*>(step + kMetadataAt + slab * kMetadataBytes) +
        kIsInt8 * kHalf * kGroupThreads + lane;
    Fragment a[4];
    uint32_t places[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      a[i] = fragment(values + i * 16 * 16);
      places[i] = metadata[i * kWarpSize];
    }
#pragma unroll
    for (int j = 0; j < kWarpTokens / 8; ++j) {
      const Fragment b = fragment(x + j * 8 * kBoxBytes);
#pragma unroll
      for (int i = 0; i < 4; ++i) multiply_add<T, kHalf>(&sums[i][4 * j], a[i], b, places[i]);
    }
  }

  __device__ __forceinline__ void run(StagedEnd& end) const {
    Sums sums = {};
#pragma unroll 1
    for (int stage = 0; stage < kStages - 1; ++stage) load_stage(stage * kSplits);
    end.load(product, piece.batch, piece.row, threadIdx.x);
#pragma unroll 1
    for (int first = 0; first < piece.steps; first += kSplits) {
      sm80::await_copy_groups<kStages - 2>();
      __syncthreads();
      load_stage(first + (kStages - 1) * kSplits);
      if (first + split >= piece.steps || slab * kSlabRows >= piece.rows) continue;
      add_half<0>(sums, memory_of(first + split));
      add_half<1>(sums, memory_of(first + split));
    }
    admit_next_kernel();
    __syncthreads();
    Sum* tile = reinterpret_cast<Sum*>(memory);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      StagedEnd::stage(tile + (split * kTokens + first_token) * kLine + slab * kSlabRows + 16 * i,
                       kLine, sums[i]);
    }
    __syncthreads();
    constexpr int kLineRuns = kRows / kRunLength;
    const int column = threadIdx.x % kLineRuns * kRunLength;
    if (column >= piece.rows) return;
#pragma unroll 1
    for (int line = threadIdx.x / kLineRuns; line < piece.tokens; line += kThreads / kLineRuns) {
      using Run = Pack<Sum, kRunLength>;
      Run total = Run::load(tile + line * kLine + column);
#pragma unroll
      for (int other = 1; other < kSplits; ++other) {
        const Run term = Run::load(tile + (other * kTokens + line) * kLine + column);
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) total.words[i] += term.words[i];
      }
      end.finish(product, piece.batch, piece.token + line, piece.row, column, total);
    }
  }
};

template <class Block>
__global__ void __launch_bounds__(kThreads)
    portable_kernel(const __grid_constant__ Product product,
                    const __grid_constant__ thin::Grid grid) {
  extern __shared__ __align__(128) char portable_shared[];
  __shared__ StagedEnd end;
  const Block block{product, grid.piece(blockIdx.x), portable_shared};
  await_prior_kernels(false);
  block.run(end);
}

template <class T>
void launch_portable(const Context& context, const PortableParams& params) {
  dispatch_value<16, 64, 128>(params.tile_tokens, [&]<int kTokens>() {
    using Block = PortableBlock<T, kTokens>;
    const thin::Grid grid(params.product.size, {false, Block::kRows, kTokens, 1, 1}, kStepWords);
    launch<portable_kernel<Block>>(context, {grid.blocks(), kThreads, Block::kSharedBytes},
                                   params.product, grid);
  });
}

}  // namespace

void portable_product(const Context& context, const PortableParams& params) {
  const Type type = params.product.type;
  if (type == Type::kInt8) return launch_portable<int8_t>(context, params);
  dispatch_float(static_cast<DType>(type), [&]<class T>() { launch_portable<T>(context, params); });
}

}  // namespace hpc::sparse24
