// A warp's products with mma.sync. It has kBands bands of 16 rows, each held as scores.cuh
// describes. Two bands halve what the products read from shared memory, which is what limits them.
#pragma once

#include "attention/sm80/shared_rows.cuh"

namespace hpc::attention::sm80 {

// A band's values in 16 bits, as a product's first factor.
template <int kCount>
struct RoundedBand {
  Fragment squares[kCount / 8];

  // Holds the values `i` and `i + 1`.
  __device__ __forceinline__ uint32_t& pair(int i) { return squares[i / 8].words[i / 2 % 4]; }
  __device__ __forceinline__ uint32_t* pairs() { return reinterpret_cast<uint32_t*>(squares); }

  template <class T>
  __device__ __forceinline__ void round(const float (&values)[kCount]) {
#pragma unroll
    for (int i = 0; i < kCount; i += 2) pair(i) = pack_pair<T>(values[i], values[i + 1]);
  }
};

// The 16 x 16 square at (row, column): a first factor or, transposed, a second one summed by row.
template <bool kTransposed, int kDepth, bool kPadded>
__device__ __forceinline__ Fragment load_square(SharedRows<kDepth, kPadded> rows, int row,
                                                int column) {
  const uint32_t own = rows.offset(threadIdx.x % 16, threadIdx.x / 16 % 2);
  return load_matrices<kTransposed>(rows.moved(own, row, column));
}

// The same square as a second factor that is summed by column.
template <int kDepth, bool kPadded>
__device__ __forceinline__ Fragment load_partners(SharedRows<kDepth, kPadded> rows, int row,
                                                  int column) {
  const uint32_t own = rows.offset(threadIdx.x % 8 + threadIdx.x / 16 % 2 * 8, threadIdx.x / 8 % 2);
  return load_matrices<false>(rows.moved(own, row, column));
}

// Adds the product of two squares to eight sums.
template <class T>
__device__ __forceinline__ void multiply_squares(float* sums, const Fragment& a,
                                                 const Fragment& b) {
  multiply_add<T>(*reinterpret_cast<float (*)[4]>(sums), a, b.words[0], b.words[1]);
  multiply_add<T>(*reinterpret_cast<float (*)[4]>(sums + 4), a, b.words[2], b.words[3]);
}

struct Nothing {
  __device__ void operator()() const {}
};

// Adds own * partners^T, as for scores. There are 2 * kCount partners. `meanwhile` runs after
// kLead columns, so that the tensor cores have work during it.
template <class T, int kLead = 0, int kBands, int kCount, int kDepth, bool kPadded,
          class Meanwhile = Nothing>
__device__ __forceinline__ void add_dot_products(float (&sums)[kBands][kCount],
                                                 SharedRows<kDepth, kPadded> own,
                                                 SharedRows<kDepth, kPadded> partners,
                                                 Meanwhile meanwhile = {}) {
  static_assert(kLead < kDepth && kLead % 16 == 0);
#pragma unroll
  for (int column = 0; column < kDepth; column += 16) {
    if (column == kLead) meanwhile();
    Fragment a[kBands];
#pragma unroll
    for (int band = 0; band < kBands; ++band) a[band] = load_square<false>(own, 16 * band, column);
#pragma unroll
    for (int i = 0; i < kCount; i += 8) {
      const Fragment b = load_partners(partners, 2 * i, column);
#pragma unroll
      for (int band = 0; band < kBands; ++band) multiply_squares<T>(&sums[band][i], a[band], b);
    }
  }
}

// Adds weights * rows, as for the output. There are 2 * kCount rows.
template <class T, int kBands, int kCount, int kDepth, bool kPadded>
__device__ __forceinline__ void add_weighted_rows(float (&sums)[kBands][kDepth / 2],
                                                  const RoundedBand<kCount> (&weights)[kBands],
                                                  SharedRows<kDepth, kPadded> rows) {
#pragma unroll
  for (int square = 0; square < kCount / 8; ++square) {
#pragma unroll
    for (int i = 0; i < kDepth / 2; i += 8) {
      const Fragment b = load_square<true>(rows, 16 * square, 2 * i);
#pragma unroll
      for (int band = 0; band < kBands; ++band)
        multiply_squares<T>(&sums[band][i], weights[band].squares[square], b);
    }
  }
}

}  // namespace hpc::attention::sm80
