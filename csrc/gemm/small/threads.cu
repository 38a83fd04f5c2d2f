// Tiles that one thread multiplies in fp32 arithmetic.
#include "gemm/small/kernel.cuh"

namespace hpc::small {
namespace {

// The elements in a vector, and the depth of a step along K.
constexpr int kVector = 4;

template <class T, int kRows, int kColumns>
struct ThreadMultiplier {
  using Element = T;
  using Result = Sums<kRows, kColumns, kColumns>;
  static constexpr int kThreads = 1;
  static constexpr int kLeastBlocks = kRows == 8 ? 2 : kRows == 4 ? 4 : 5;

  static __device__ __forceinline__ void multiply(Result& sums, const Shares& shares, View x,
                                                  View weight, int tile_m, int tile_n) {
    sums.rows = spread<kRows>(shares.x_read, tile_m, shares.tiles_m);
    sums.columns = spread<kColumns>(shares.weight_read, tile_n, shares.tiles_n);
    int done = 0;
    if constexpr (kColumns < kVector) {
      done = add_in_chains(sums, x, weight, shares.k);
    } else if (shares.x_read == Read::kAlongK) {
      done = shares.weight_read == Read::kAlongK
                 ? add_vectors<Read::kAlongK, Read::kAlongK>(sums, x, weight, shares.k)
                 : add_vectors<Read::kAlongK, Read::kAcrossK>(sums, x, weight, shares.k);
    } else if (shares.x_read == Read::kAcrossK) {
      done = shares.weight_read == Read::kAlongK
                 ? add_vectors<Read::kAcrossK, Read::kAlongK>(sums, x, weight, shares.k)
                 : add_vectors<Read::kAcrossK, Read::kAcrossK>(sums, x, weight, shares.k);
    }
#pragma unroll 2
    for (int k = done; k < shares.k; ++k) add_elements(sums.values, sums, x, weight, k);
  }

 private:
  // Unless a vector spans them, a thread's rows interleave with its neighbours', which spreads
  // their reads over the banks.
  template <int kCount>
  static __device__ __forceinline__ Spread spread(Read read, int tile, const Divisor& tiles) {
    if (read == Read::kAcrossK) return {tile * kCount, 1};
    return {tile, static_cast<int>(tiles.value)};
  }

  static __device__ __forceinline__ void add_outer(float (&values)[kRows][kColumns],
                                                   const float (&x)[kRows],
                                                   const float (&weight)[kColumns]) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) values[i][j] = fmaf(x[i], weight[j], values[i][j]);
    }
  }

  template <int kCount>
  static __device__ __forceinline__ void read_elements(float (&values)[kCount], const View& factor,
                                                       const Spread& rows, int k) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      values[i] = static_cast<float>(*in_shared<T>(factor.at(rows[i], k)));
    }
  }

  static __device__ __forceinline__ void add_elements(float (&values)[kRows][kColumns],
                                                      const Result& sums, const View& x,
                                                      const View& weight, int k) {
    float left[kRows], right[kColumns];
    read_elements(left, x, sums.rows, k);
    read_elements(right, weight, sums.columns, k);
    add_outer(values, left, right);
  }

  // A small tile keeps several partial sums, which hides their latency and shortens their error.
  // Returns how much of K it has covered.
  static __device__ __forceinline__ int add_in_chains(Result& sums, const View& x,
                                                      const View& weight, int depth) {
    if (depth < 2 * kVector) return 0;
    float chains[kVector][kRows][kColumns] = {};
    int k = 0;
#pragma unroll 1
    for (; k + kVector <= depth; k += kVector) {
#pragma unroll
      for (int i = 0; i < kVector; ++i) add_elements(chains[i], sums, x, weight, k + i);
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int j = 0; j < kColumns; ++j) {
        sums.values[i][j] =
            (chains[0][i][j] + chains[1][i][j]) + (chains[2][i][j] + chains[3][i][j]);
      }
    }
    return k;
  }

  template <Read kRead, int kCount>
  static __device__ __forceinline__ void read_vectors(float (&values)[kVector][kCount], View factor,
                                                      const Spread& rows, int k) {
    constexpr bool kAlong = kRead == Read::kAlongK;
    (kAlong ? factor.column_pitch : factor.row_pitch) = sizeof(T);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int row = kAlong ? i : i / kVector * kVector, step = kAlong ? 0 : i % kVector;
      const int place = factor.at(kAlong ? rows[row] : rows.first + row, k + step);
      const auto pack = Pack<T, kVector>::load(in_shared<T>(place));
#pragma unroll
      for (int j = 0; j < kVector; ++j) (kAlong ? values[j][row] : values[step][row + j]) = pack[j];
    }
  }

  // Returns how much of K it has covered.
  template <Read kXRead, Read kWeightRead>
  static __device__ __forceinline__ int add_vectors(Result& sums, const View& x, const View& weight,
                                                    int depth) {
    int k = 0;
#pragma unroll 1
    for (; k + kVector <= depth; k += kVector) {
      float left[kVector][kRows], right[kVector][kColumns];
      read_vectors<kXRead>(left, x, sums.rows, k);
      read_vectors<kWeightRead>(right, weight, sums.columns, k);
#pragma unroll
      for (int i = 0; i < kVector; ++i) add_outer(sums.values, left[i], right[i]);
    }
    return k;
  }
};

}  // namespace

void multiply_in_threads(const Context& context, const Params& params) {
  const Tile tile = params.shares.tile;
  if (tile == Tile::k8x4) return launch_shares<ThreadMultiplier<float, 8, 4>>(context, params);
  dispatch_float(params.shares.dtype, [&]<class T>() {
    dispatch_value<1, 2, 4>(1 << static_cast<int>(tile), [&]<int kSide>() {
      launch_shares<ThreadMultiplier<T, kSide, kSide>>(context, params);
    });
  });
}

}  // namespace hpc::small
