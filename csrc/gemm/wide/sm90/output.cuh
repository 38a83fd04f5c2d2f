// The fp32 output of a tiled product: which tile answers for an element, and what follows its sum.
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "gemm/wide/sm90/wide.h"
#include "tile/scheduler.cuh"

namespace hpc::sm90 {

// The rows, or the columns, of a tile that it stores. Tiles overlap at the matrix's far edges, and
// only one may store an element, since the residual may be the output.
struct Extent {
  int skipped;
  unsigned count;

  __device__ __forceinline__ bool has(int index) const { return index - skipped < count; }
  __device__ __forceinline__ int end() const { return count ? skipped + count : 0; }
};

// Where a tile's sums go, and what they meet on the way. Pointers are to the tile's first element.
struct Sink {
  float *out, *kept;
  const float *bias, *residual;
  int64_t residual_row_stride, residual_column_stride;
  int width;
  float alpha, beta;
  Activation activation;
  Extent rows, columns;
};

// A thread's packs of kSize sums: one in each of kCount rows of a tile, at the same column.
template <int kSize, int kCount, bool kMayAddResidual>
class Comb {
  using Values = Pack<float, kSize>;

 public:
  using Sums = float[kCount * kSize];

  // Starts to load the bias and the residual.
  __device__ __forceinline__ Comb(const Sink& sink, int row, int column, int row_step)
      : row_(row), column_(column), row_step_(row_step) {
    bias_ = load_if(sink.bias && sink.columns.has(column), sink.bias + column);
    const float* first = sink.residual + row * sink.residual_row_stride +
                         column * (kSize > 1 ? 1 : sink.residual_column_stride);
#pragma unroll
    for (int i = 0; i < kCount * kMayAddResidual; ++i) {
      residual_[i] = load_if(sink.residual && is_stored(sink, i),
                             first + i * row_step * sink.residual_row_stride);
    }
  }

  // For a sink with no activation.
  __device__ __forceinline__ void finish_plainly(const Sink& sink, Sums& sums) const {
    add_terms(sink, sums);
    store(sink, sink.out, sums);
  }

  __device__ __forceinline__ void finish(const Sink& sink, Sums& sums) const {
    add_terms(sink, sums);
    if (sink.activation != Activation::kNone) {
      if (sink.kept) store(sink, sink.kept, sums);
      activate_all(sink.activation, sums);
    }
    store(sink, sink.out, sums);
  }

 private:
  // Adding -0 changes nothing, not even the sign of a zero.
  static __device__ __forceinline__ Values load_if(bool condition, const float* address) {
    return condition ? Values::load(address) : Values::from([](int) { return -0.0f; });
  }

  __device__ __forceinline__ bool is_stored(const Sink& sink, int pack) const {
    return sink.rows.has(row_ + pack * row_step_) & sink.columns.has(column_);
  }

  __device__ __forceinline__ void add_terms(const Sink& sink, Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kCount * kSize; ++i) {
      sums[i] = fmaf(sink.alpha, sums[i], bias_[i % kSize]);
      if (kMayAddResidual) sums[i] = fmaf(sink.beta, residual_[i / kSize][i % kSize], sums[i]);
    }
  }

  // Predicated by hand: the compiler would branch, or split a pack's store in four.
  __device__ __forceinline__ void store(const Sink& sink, float* matrix, const Sums& sums) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float* target = matrix + column_ + int64_t{row_ + i * row_step_} * sink.width;
      const float* pack = &sums[i * kSize];
      if constexpr (kSize == 1) {
        asm volatile("{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.f32 [%1], %2; }" ::"r"(
                         int{is_stored(sink, i)}),
                     "l"(target), "f"(pack[0])
                     : "memory");
      } else {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %0, 0;\n"
            "@p st.global.v4.f32 [%1], {%2, %3, %4, %5}; }" ::"r"(int{is_stored(sink, i)}),
            "l"(target), "f"(pack[0]), "f"(pack[1]), "f"(pack[2]), "f"(pack[3])
            : "memory");
      }
    }
  }

  // Four at a time, rotating the registers: fp32 activations are too long to unroll.
  static __device__ __forceinline__ void activate_all(Activation activation, Sums& sums) {
    constexpr int kSums = kCount * kSize, kAtOnce = kSums < 4 ? kSums : 4;
#pragma unroll 1
    for (int done = 0; done < kSums; done += kAtOnce) {
      float results[kAtOnce];
      with_activation(activation, [&]<Activation kKind>() {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) results[i] = activate<kKind, float>(sums[i]);
      });
#pragma unroll
      for (int i = 0; i < kSums; ++i) {
        sums[i] = i + kAtOnce < kSums ? sums[(i + kAtOnce) % kSums] : results[i % kAtOnce];
      }
    }
  }

  int row_, column_, row_step_;
  Values bias_, residual_[kCount];
};

struct WideOutput {
  explicit WideOutput(const WideParams& params)
      : epilogue(params.epilogue),
        size(params.size),
        width(params.swapped ? size.m : size.n),
        matrix_size(int64_t{size.m} * size.n),
        swapped(params.swapped) {
    const auto bits = [](const void* data) { return reinterpret_cast<int64_t>(data); };
    const Strided& residual = epilogue.residual;
    const int64_t strides = width | residual.batch_stride | residual.row_stride;
    const int64_t starts =
        bits(epilogue.out) | bits(epilogue.kept) | bits(epilogue.bias) | bits(residual.data);
    packed = (starts | strides * sizeof(float)) % sizeof(float4) == 0 &&
             (!residual.data || residual.column_stride == 1);
    if (!residual.data) epilogue.beta = 1;
  }

  WideEpilogue epilogue;
  ProductSize size;
  int width;
  int64_t matrix_size;
  bool swapped;
  bool packed;  // Whether every row of every tensor is whole, aligned packs of four.

  __device__ __forceinline__ Sink sink(const Work& work, int tile_m, int tile_n) const {
    const auto extent = [](int skipped, int end) {
      return Extent{skipped, static_cast<unsigned>(max(end - skipped, 0))};
    };
    const Extent along_m = extent(work.skipped_rows, min(size.m - work.row, tile_m));
    const Extent along_n = extent(work.skipped_columns, min(size.n - work.column, tile_n));
    const int row = swapped ? work.column : work.row, column = swapped ? work.row : work.column;
    const auto moved = [](auto* data, int64_t offset) { return data ? data + offset : nullptr; };
    const int64_t first = work.batch * matrix_size + int64_t{row} * width + column;
    const auto& [residual, batch_stride, row_stride, column_stride] = epilogue.residual;
    return {epilogue.out + first,
            moved(epilogue.kept, first),
            moved(epilogue.bias, column),
            moved(static_cast<const float*>(residual),
                  work.batch * batch_stride + row * row_stride + column * column_stride),
            row_stride,
            column_stride,
            width,
            epilogue.alpha,
            epilogue.beta,
            epilogue.activation,
            swapped ? Extent(along_n) : Extent(along_m),
            swapped ? Extent(along_m) : Extent(along_n)};
  }
};

}  // namespace hpc::sm90
