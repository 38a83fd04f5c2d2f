// The fp32 output of a tiled product: which tile answers for an element, and what follows its sum.
#pragma once

#include <climits>

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "gemm/wide/sm90/wide.h"
#include "tile/scheduler.cuh"

namespace hpc::sm90 {

// A tile's place in the output.
struct Window {
  int batch, row, column;
  // Tiles overlap at the matrix's far edges. Since the residual may be the output, each stores
  // only from here on.
  int first_row, first_column;
};

// A thread's packs of kSize sums: one in each of kCount rows, at the same column.
template <int kSize, int kCount>
struct Comb {
  int batch, row, column, row_step;
  unsigned stored;  // A bit for each pack.

  // Calls `body(index of the first sum, pack's address)` for the packs that are stored.
  template <class T, class Body>
  __device__ __forceinline__ void each(T* first, int64_t row_stride, Body body) const {
    const int64_t step = row_stride * row_step;
#pragma unroll
    for (int i = 0; i < kCount; ++i, first += step) {
      if (stored >> i & 1) body(i * kSize, first);
    }
  }

  __device__ __forceinline__ void store(float* first, int64_t row_stride,
                                        const float (&sums)[kSize * kCount]) const {
    each(first, row_stride, [&](int i, float* pack) {
      if constexpr (kSize == 1) {
        *pack = sums[i];
      } else {
        // Given a plain assignment, the compiler may split the store in four.
        __stwb(reinterpret_cast<float4*>(pack), {sums[i], sums[i + 1], sums[i + 2], sums[i + 3]});
      }
    });
  }
};

struct WideOutput {
  explicit WideOutput(const WideParams& params)
      : epilogue(params.epilogue),
        partials(params.partials),
        rows(params.swapped ? params.size.n : params.size.m),
        columns(params.swapped ? params.size.m : params.size.n),
        tile_columns(params.swapped ? params.tiling.tile_m : params.tiling.tile_n),
        tile_size(params.tiling.tile_m * params.tiling.tile_n),
        swapped(params.swapped) {
    const auto bits = [](const void* data) { return reinterpret_cast<int64_t>(data); };
    const Strided& residual = epilogue.residual;
    const int64_t strides = columns | residual.batch_stride | residual.row_stride;
    const int64_t starts =
        bits(epilogue.out) | bits(epilogue.kept) | bits(epilogue.bias) | bits(residual.data);
    packed = (starts | strides * sizeof(float)) % sizeof(float4) == 0 &&
             (!residual.data || residual.column_stride == 1);
  }

  WideEpilogue epilogue;
  float* partials;  // Row-major tiles, indexed by Work::partial.
  int rows, columns, tile_columns, tile_size;
  bool swapped;
  bool packed;  // Whether every row of every tensor is whole, aligned packs of four.

  // The tile's sides are given apart, so that they can be constants.
  __device__ __forceinline__ Window window(const Work& work, const Seat& seat, const Tiling& tiling,
                                           int tile_m, int tile_n) const {
    const int down = ceil_div(work.row, tile_m), across = ceil_div(work.column, tile_n);
    // A block whose tile would lie outside the matrix repeats its neighbour's.
    const bool repeats = (down & (tiling.cluster_m - 1)) != seat.row ||
                         (across & (tiling.cluster_n - 1)) != seat.column;
    const int first_m = repeats ? INT_MAX : down * tile_m, first_n = across * tile_n;
    return swapped ? Window{work.batch, work.column, work.row, first_n, first_m}
                   : Window{work.batch, work.row, work.column, first_m, first_n};
  }

  // From a place within the window.
  template <int kSize, int kCount>
  __device__ __forceinline__ Comb<kSize, kCount> comb(const Window& window, int row, int column,
                                                      int row_step) const {
    Comb<kSize, kCount> comb{window.batch, window.row + row, window.column + column, row_step, 0};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int at = comb.row + i * row_step;
      comb.stored |= (at >= window.first_row && at < rows) << i;
    }
    if (comb.column < window.first_column || comb.column >= columns) comb.stored = 0;
    return comb;
  }

  __device__ __forceinline__ const float* residual_at(int batch, int row, int column) const {
    const Strided& residual = epilogue.residual;
    return static_cast<const float*>(residual.data) + batch * residual.batch_stride +
           row * residual.row_stride + column * residual.column_stride;
  }

  // Turns sums into the activation's input.
  template <int kSize, int kCount>
  __device__ __forceinline__ void add_terms(const Comb<kSize, kCount>& comb,
                                            float (&sums)[kSize * kCount]) const {
    using Values = Pack<float, kSize>;
    // Adding -0 changes nothing, not even the sign of a zero.
    Values bias = Values::from([](int) { return -0.0f; });
    if (epilogue.bias && comb.stored) bias = Values::load(epilogue.bias + comb.column);
    if (epilogue.residual.data) {
      Values residual[kCount] = {};
      comb.each(residual_at(comb.batch, comb.row, comb.column), epilogue.residual.row_stride,
                [&](int i, const float* pack) { residual[i / kSize] = Values::load(pack); });
#pragma unroll
      for (int i = 0; i < kSize * kCount; ++i) {
        const float biased = fmaf(epilogue.alpha, sums[i], bias[i % kSize]);
        sums[i] = fmaf(epilogue.beta, residual[i / kSize][i % kSize], biased);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kSize * kCount; ++i) {
        sums[i] = fmaf(epilogue.alpha, sums[i], bias[i % kSize]);
      }
    }
  }

  template <int kSize, int kCount>
  __device__ __forceinline__ void store(float* matrix, const Comb<kSize, kCount>& comb,
                                        const float (&sums)[kSize * kCount]) const {
    comb.store(matrix + (int64_t{comb.batch} * rows + comb.row) * columns + comb.column, columns,
               sums);
  }

  // Four at a time, rotating the registers: fp32 activations are too long to unroll.
  template <int kCount>
  __device__ __forceinline__ void activate_all(float (&sums)[kCount]) const {
    constexpr int kAtOnce = kCount < 4 ? kCount : 4;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce) {
      float results[kAtOnce];
      with_activation(epilogue.activation, [&]<Activation kKind>() {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) results[i] = activate<kKind, float>(sums[i]);
      });
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        sums[i] = i + kAtOnce < kCount ? sums[(i + kAtOnce) % kCount] : results[i % kAtOnce];
      }
    }
  }

  template <int kSize, int kCount>
  __device__ __forceinline__ void finish(const Comb<kSize, kCount>& comb,
                                         float (&sums)[kSize * kCount]) const {
    add_terms(comb, sums);
    if (epilogue.activation != Activation::kNone) {
      if (epilogue.kept) store(epilogue.kept, comb, sums);
      activate_all(sums);
    }
    store(epilogue.out, comb, sums);
  }
};

// Finishes the tiles that were split along K. It adds their parts in a fixed order.
void sum_wide_splits(const Context& context, const Scheduler& scheduler, const WideOutput& output);

}  // namespace hpc::sm90
