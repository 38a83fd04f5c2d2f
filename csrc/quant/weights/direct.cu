// The kernel for any card, which reads both factors straight to registers. Tensor cores sum over K
// in any order, so a lane takes a whole run of each of its rows, and of its token.
#include "core/launch.cuh"
#include "quant/weights/decoder.cuh"
#include "quant/weights/terms.cuh"
#include "quant/weights/tile_end.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::quant::weights {
namespace {

struct DirectArguments {
  SplitProduct split;
  TermTable table;
};

// A warp takes kTiles times 16 rows, which share its loads of the tokens.
template <class T, int kTokens>
class DirectWarp {
 public:
  static constexpr int kTiles = kTokens > 8 ? 2 : 1, kRows = kTiles * kWarpRows;
  static constexpr int kMostThreads = kTokens > 16 ? 256 : 512;
  using Sums = float[kTiles][kTokens / 2];

  __device__ __forceinline__ DirectWarp(const DirectArguments& arguments, const thin::Piece& piece,
                                        int upper)
      : shape_(arguments.split.product.shape), table_(arguments.table) {
    const Product& product = arguments.split.product;
    const int line = threadIdx.x % kWarpSize / 4;
    x_ = static_cast<const T*>(product.x) + (piece.token + line) * shape_.x_stride;
    tokens_left_ = piece.tokens - line;
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      rows_[i] = static_cast<const char*>(product.weight) +
                 min(upper + 8 * i, shape_.size.n - 1) * shape_.weight_stride;
      if (i % 2 == 0) term_rows_[i / 2] = table_.rows(upper + 8 * i);
    }
  }

  __device__ __forceinline__ void prefetch_terms(int k) const {
#pragma unroll
    for (const TermRows& rows : term_rows_) table_.prefetch(rows, k);
  }

  __device__ __forceinline__ void prefetch(unsigned k) const {
    if (k >= shape_.size.k) return;
#pragma unroll
    for (const char* row : rows_)
      thin::prefetch_to_l2(row + (k >> (shape_.format == Format::kInt4)));
  }

  // For the lane's run that starts at `k`. Past K, the tokens are zeros.
  template <Coding kCoding>
  __device__ __forceinline__ void add(Sums& sums, int k) const {
    constexpr int kPacks = kCoding == Coding::kInt4 ? 1 : 2;
    const Decoder<T, kCoding> decoder(shape_.format);
    const int left = shape_.size.k - k;
    Words codes[2 * kTiles][kPacks] = {};
    Terms terms[kTiles];
#pragma unroll
    for (int i = 0; i < 2 * kTiles * kPacks; ++i) {
      const int pack = i % kPacks;
      if (16 * pack < left)
        codes[i / kPacks][pack] = load(rows_[i / kPacks] + k / 2 * kPacks, pack);
    }
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      terms[tile] = table_.load(term_rows_[tile], k, decoder.kMiddle);
    }
#pragma unroll
    for (int octet = 0; octet < 4; ++octet) {
      Words tokens[kTokens / 8] = {};
#pragma unroll
      for (int i = 0; i < kTokens / 8; ++i) {
        if (8 * octet < left && 8 * i < tokens_left_) {
          tokens[i] = load(x_ + 8 * i * shape_.x_stride + k, octet);
        }
      }
#pragma unroll
      for (int i = 0; i < 2 * kTiles; ++i) {
        const int tile = i / 2, first_pair = i % 2 * 2;
        const uint32_t zeros = decoder.zeros(terms[tile].zeros[0], terms[tile].zeros[1]);
        sm80::Fragment weights;
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int row = j % 2, pair = first_pair + j / 2;
          const auto& run = codes[2 * tile + row];
          const uint32_t word = kPacks == 1
                                    ? run[0].words[pair]
                                    : run[octet / 2 % kPacks].words[octet % 2 * 2 + pair / 2];
          weights.words[j] = decoder.scaled(word, kPacks == 1 ? octet : pair % 2, zeros, row,
                                            decoder.scale(terms[tile].scales[row]));
        }
#pragma unroll
        for (int j = 0; j < kTokens / 8; ++j) {
          sm80::multiply_add<T>(reinterpret_cast<float (&)[4]>(sums[tile][4 * j]), weights,
                                tokens[j].words[first_pair], tokens[j].words[first_pair + 1]);
        }
      }
    }
  }

 private:
  using Words = Pack<uint32_t, 4>;

  static __device__ __forceinline__ Words load(const void* first, int pack) {
    return bits_as<Words>(__ldca(static_cast<const uint4*>(first) + pack));
  }

  const Shape& shape_;
  const TermTable& table_;
  const T* x_;
  const char* rows_[2 * kTiles];
  TermRows term_rows_[kTiles];
  int tokens_left_;
};

template <class T, int kTokens>
__global__ void __launch_bounds__(DirectWarp<T, kTokens>::kMostThreads, 1)
    direct_kernel(const __grid_constant__ DirectArguments arguments) {
  using Warp = DirectWarp<T, kTokens>;
  constexpr int kStepsAhead = 3;
  extern __shared__ float4 direct_tiles[];
  const SplitProduct& split = arguments.split;
  const thin::Piece piece = split.piece();
  const int warp = threadIdx.x / kWarpSize, lane = threadIdx.x % kWarpSize;
  const int team = thread_quotient(warp, split.turns), turn = warp - team * split.turns;
  const int upper = team * Warp::kRows + lane / 4, own_k = lane % 4 * kRunDepth;
  const unsigned stride = split.turns * kUnitDepth;
  const Warp product(arguments, piece, piece.row + upper);
  product.prefetch_terms(turn * kUnitDepth + own_k);
#pragma unroll 1
  for (int step = 0; step < kStepsAhead; ++step) {
    product.prefetch(turn * kUnitDepth + step * stride + own_k);
  }
  await_prior_kernels();
  typename Warp::Sums sums;
#pragma unroll
  for (int tile = 0; tile < Warp::kTiles; ++tile) {
    start_sums(sums[tile], split.product, piece.row + upper + tile * kWarpRows, turn == 0);
  }
  with_coding(split.product.shape.format, [&]<Coding kCoding>() {
#pragma unroll 1
    for (unsigned k = turn * kUnitDepth; k < split.product.shape.size.k; k += stride) {
      product.prefetch(k + kStepsAhead * stride + own_k);
      product.template add<kCoding>(sums, k + own_k);
    }
  });
#pragma unroll
  for (int tile = 0; tile < Warp::kTiles; ++tile) {
    stage_sums<kTokens>(reinterpret_cast<float*>(direct_tiles) + turn * split.layout.floats,
                        split.layout.line, sums[tile], upper + tile * kWarpRows, piece.rows);
  }
  split.finish(piece, {{direct_tiles}, 1, 0, piece.tokens, split.line_quads()}, direct_tiles);
}

}  // namespace

void direct_product(const Context& context, const DirectParams& params) {
  const Product& product = params.product;
  const DirectArguments arguments{{product, params.split, kUnitDepth}, TermTable(product)};
  const SplitProduct& split = arguments.split;
  dispatch_half(product.shape.dtype, [&]<class T>() {
    dispatch_value<8, 16, 32>(params.split.cut.tile_tokens, [&]<int kTokens>() {
      const int warps =
          ceil_div(params.split.cut.tile_rows, DirectWarp<T, kTokens>::kRows) * split.turns;
      launch<direct_kernel<T, kTokens>>(
          context, {split.grid.blocks(), warps * kWarpSize, split.tiles_bytes()}, arguments);
    });
  });
}

}  // namespace hpc::quant::weights
