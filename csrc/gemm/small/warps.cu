// Tiles that one warp multiplies on the tensor cores.
#include "gemm/small/kernel.cuh"

namespace hpc::small {
namespace {

// The side of a fragment, and the depth of a step along K.
constexpr int kSide = 16;

// Four 8 x 8 blocks: the upper and lower rows of the first half of K, then those of the second.
using Fragment = uint32_t[4];

template <class T>
__device__ __forceinline__ void add_product(float* upper, float* lower, const Fragment& x,
                                            uint32_t first, uint32_t second) {
#define HPC_MMA(type)                                                                        \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"                 \
      : "+f"(upper[0]), "+f"(upper[1]), "+f"(lower[0]), "+f"(lower[1])                       \
      : "r"(x[0]), "r"(x[1]), "r"(x[2]), "r"(x[3]), "r"(first), "r"(second))
  if constexpr (std::is_same_v<T, bf16>) {
    HPC_MMA("bf16");
  } else {
    HPC_MMA("f16");
  }
#undef HPC_MMA
}

template <bool kTransposed>
__device__ __forceinline__ void load_matrices(Fragment& f, int place) {
  const unsigned address = __cvta_generic_to_shared(in_shared<char>(place));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(f[0]), "=r"(f[1]), "=r"(f[2]), "=r"(f[3]) : "r"(address) : "memory");
  }
}

// Walks kCount fragments of a factor along K.
template <int kCount>
class FragmentReader {
 public:
  __device__ __forceinline__ FragmentReader(const View& factor, Read read, int first_row)
      : factor_(factor), read_(read) {
    const int lane = threadIdx.x % kWarpSize;
    const int line = lane % 8, lower = lane & 8, later = lane / 16 * 8;
    const int row = read == Read::kElements ? lane / 4 : read == Read::kAlongK ? lower + line : lower;
    const int k = read == Read::kElements ? lane % 4 * 2 : read == Read::kAlongK ? later : later + line;
    factor_.origin = factor.at(first_row + row, k);
  }

  __device__ __forceinline__ void next(Fragment (&fragments)[kCount]) {
    if (read_ == Read::kElements) {
#pragma unroll
      for (int i = 0; i < 4 * kCount; ++i) {
        const int row = i / 4 * kSide + i % 2 * 8, k = i % 4 / 2 * 8;
        fragments[i / 4][i % 4] = __byte_perm(*in_shared<uint16_t>(factor_.at(row, k)),
                                              *in_shared<uint16_t>(factor_.at(row, k + 1)), 0x5410);
      }
    } else if (read_ == Read::kAlongK) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) load_matrices<false>(fragments[i], factor_.at(i * kSide, 0));
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) load_matrices<true>(fragments[i], factor_.at(i * kSide, 0));
    }
    factor_.origin = factor_.at(0, kSide);
  }

 private:
  View factor_;
  Read read_;
};

// What lies past the end of K may be NaN, so both factors must lose it.
template <int kCount>
__device__ __forceinline__ void clear_beyond(Fragment (&fragments)[kCount], int depth) {
#pragma unroll
  for (int i = 0; i < 4 * kCount; ++i) {
    const int left = depth - i % 4 / 2 * 8 - static_cast<int>(threadIdx.x % 4) * 2;
    fragments[i / 4][i % 4] &= left > 1 ? ~0u : left == 1 ? 0xffffu : 0u;
  }
}

// The tile is a square of kCount fragments a side.
template <class T, int kCount>
struct WarpMultiplier {
  using Element = T;
  using Result = Sums<2 * kCount, 4 * kCount, 2>;
  static constexpr int kThreads = kWarpSize;
  static constexpr int kLeastBlocks = kCount == 1 ? 4 : 3;

  static __device__ __forceinline__ void multiply(Result& sums, const Shares& shares, View x,
                                                  View weight, int tile_m, int tile_n) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = tile_m * kCount * kSide, column = tile_n * kCount * kSide;
    sums.rows = {row + lane / 4, 8};
    sums.columns = {column + lane % 4 * 2, 1};
    sums.run_step = 8;
    FragmentReader<kCount> x_reader(x, shares.x_read, row);
    FragmentReader<kCount> weight_reader(weight, shares.weight_read, column);
#pragma unroll 1
    for (int depth = shares.k; depth > 0; depth -= kSide) {
      Fragment left[kCount], right[kCount];
      x_reader.next(left);
      weight_reader.next(right);
      if (depth < kSide) {
        clear_beyond(left, depth);
        clear_beyond(right, depth);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kCount; ++j) {
          add_product<T>(&sums.values[2 * i][2 * j], &sums.values[2 * i + 1][2 * j], left[i],
                         right[j / 2][j % 2], right[j / 2][j % 2 + 2]);
        }
      }
    }
  }
};

}  // namespace

void multiply_in_warps(const Context& context, const Params& params) {
  dispatch_half(params.shares.dtype, [&]<class T>() {
    dispatch_value<1, 2>(params.shares.tile == Tile::k16x16 ? 1 : 2, [&]<int kCount>() {
      launch_shares<WarpMultiplier<T, kCount>>(context, params);
    });
  });
}

}  // namespace hpc::small
