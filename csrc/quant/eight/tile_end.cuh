// The end of a block that has one tile, whose sums pass through shared memory.
#pragma once

#include "quant/eight/terms.cuh"
#include "quant/output.cuh"

namespace hpc::quant::eight {

template <int kRows, int kColumns>
struct TileEnd {
  Terms<kRows, kColumns> terms;
  ZeroTerms<kRows, kColumns> zeros;

  // For a whole warp.
  __device__ __forceinline__ void load(const Product& product, int row, int column) {
    terms.load(product, row, column);
    if (product.has_zero_points()) zeros.load(product, row, column);
  }

  // Finishes neighbouring sums, from `place` in a tile that starts at `corner`. Both are inside.
  template <class Sum>
  __device__ __forceinline__ void finish(const Product& product, const RunWriter& writer,
                                         Place corner, Place place,
                                         Pack<Sum, kRunLength> sums) const {
    if constexpr (std::is_integral_v<Sum>) {
      if (product.has_zero_points()) {
#pragma unroll
        for (int i = 0; i < kRunLength; ++i)
          sums.words[i] -= zeros.excess(place.row, place.column + i);
      }
    }
    const auto scales = Pack<float, kRunLength>::load(&terms.column_scales[place.column]);
    const auto bias = Pack<float, kRunLength>::load(&terms.bias[place.column]);
    RunWriter::Values values;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      values[i] = scaled(sums.words[i], terms.row_scales[place.row], scales[i], bias[i]);
    }
    const int n = product.n(), column = corner.column + place.column;
    writer.write({int64_t{corner.row + place.row} * n + column, 1, n - column, n % kRunLength == 0},
                 values);
  }
};

}  // namespace hpc::quant::eight
