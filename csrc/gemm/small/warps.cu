// Tiles that one warp multiplies on the tensor cores.
#include "gemm/small/kernel.cuh"

namespace hpc::small {
namespace {

using sm80::Fragment;

// A fragment is a square of this side, and of four blocks.
constexpr int kSide = 16, kBlockSide = 8;

// Walks kCount fragments of a factor along K. The instruction wants the blocks of x in the order of
// their rows first, and those of the weight in the order of K first.
template <int kCount, bool kIsWeight>
class FragmentReader {
 public:
  __device__ __forceinline__ FragmentReader(const View& factor, Read read, int first_row)
      : factor_(factor), read_(read) {
    const int lane = threadIdx.x % kWarpSize, block = lane / kBlockSide, line = lane % kBlockSide;
    const bool by_elements = read == Read::kElements;
    const int row = by_elements ? lane / 4 : block_row(block) + (read == Read::kAlongK) * line;
    const int k = by_elements ? lane % 4 * 2 : block_k(block) + (read == Read::kAcrossK) * line;
    factor_.origin = factor.at(first_row + row, k);
  }

  __device__ __forceinline__ void read(Fragment (&fragments)[kCount], int k) const {
    if (read_ == Read::kElements) {
      each_word(fragments, [&](uint32_t& word, int row, int ahead) {
        word = __byte_perm(*in_shared<uint16_t>(factor_.at(row, k + ahead)),
                           *in_shared<uint16_t>(factor_.at(row, k + ahead + 1)), 0x5410);
      });
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int line = factor_.at(i * kSide, k);
        fragments[i] = read_ == Read::kAlongK ? sm80::load_matrices<false>(line)
                                              : sm80::load_matrices<true>(line);
      }
    }
  }

  // What lies past the end of K may be NaN, so both factors must lose it.
  static __device__ __forceinline__ void clear_beyond(Fragment (&fragments)[kCount], int depth) {
    each_word(fragments, [&](uint32_t& word, int, int ahead) {
      const int left = depth - ahead - static_cast<int>(threadIdx.x % 4) * 2;
      word &= left > 1 ? ~0u : left == 1 ? 0xffffu : 0u;
    });
  }

 private:
  static __device__ __forceinline__ int block_row(int block) {
    return (kIsWeight ? block / 2 : block % 2) * kBlockSide;
  }

  static __device__ __forceinline__ int block_k(int block) {
    return (kIsWeight ? block % 2 : block / 2) * kBlockSide;
  }

  template <class Body>
  static __device__ __forceinline__ void each_word(Fragment (&fragments)[kCount], Body body) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      body(fragments[i / 4].words[i % 4], i / 4 * kSide + block_row(i % 4), block_k(i % 4));
    }
  }

  View factor_;
  Read read_;
};

// The tile is a square of kCount fragments a side.
template <class T, int kCount>
struct WarpMultiplier {
  using Element = T;
  using Result = Sums<2 * kCount, 4 * kCount, 2, kBlockSide>;
  static constexpr int kThreads = kWarpSize;
  static constexpr int kLeastBlocks = kCount == 1 ? 5 : 3;

  static __device__ __forceinline__ void multiply(Result& sums, const Shares& shares, View x,
                                                  View weight, int tile_m, int tile_n) {
    const int lane = threadIdx.x % kWarpSize;
    const int row = tile_m * kCount * kSide, column = tile_n * kCount * kSide;
    sums.rows = {row + lane / 4, kBlockSide};
    sums.columns = {column + lane % 4 * 2, 1};
    const FragmentReader<kCount, false> x_reader(x, shares.x_read, row);
    const FragmentReader<kCount, true> weight_reader(weight, shares.weight_read, column);
    float blocks[kCount][2 * kCount][4] = {};
    int k = 0;
#pragma unroll 1
    do {
      Fragment left[kCount], right[kCount];
      x_reader.read(left, k);
      weight_reader.read(right, k);
      if (shares.k - k < kSide) {
        x_reader.clear_beyond(left, shares.k - k);
        weight_reader.clear_beyond(right, shares.k - k);
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
#pragma unroll
        for (int j = 0; j < 2 * kCount; ++j) {
          const uint32_t* words = &right[j / 2].words[j % 2 * 2];
          sm80::multiply_add<T>(blocks[i][j], left[i], words[0], words[1]);
        }
      }
    } while ((k += kSide) < shares.k);
#pragma unroll
    for (int i = 0; i < 2 * kCount; ++i) {
#pragma unroll
      for (int j = 0; j < 4 * kCount; ++j)
        sums.values[i][j] = blocks[i / 2][j / 2][i % 2 * 2 + j % 2];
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
