// From a tile's sums, through shared memory, to an output whose rows may lie anywhere.
#pragma once

#include "conv/geometry.h"
#include "device/activation.cuh"
#include "tile/sm80/inbox.cuh"
#include "tile/sm80/staged_sums.cuh"

namespace hpc::conv::portable {

using sm80::kQuad;

constexpr int64_t kNoRow = -1;

// Where a tile goes. Each row has an offset of its own, which leads to the tile's first column.
struct Target {
  void* out;
  int64_t column_stride;
  int columns;     // That exist, from the tile's first on.
  bool is_packed;  // Whether quads are dense, aligned and whole.
};

// Out of line, since the formulas are long and each kernel would hold several copies.
template <class T>
__device__ __noinline__ float4 activated_quad(float4 sums, Activation kind) {
  with_activation(kind, [&]<Activation kKind>() {
    sums = {activate<kKind, T>(sums.x), activate<kKind, T>(sums.y), activate<kKind, T>(sums.z),
            activate<kKind, T>(sums.w)};
  });
  return sums;
}

template <class S>
class TileOutput {
 public:
  struct Tables {
    int64_t rows[S::kRows];
    float4 bias[S::kColumns / kQuad];
  };

  __device__ __forceinline__ TileOutput(char* memory, const Tables& tables)
      : sums_(reinterpret_cast<float*>(memory)), tables_(tables) {}

  // For all threads. exact(row, column) gives a sum that the split fp32 product could not.
  template <class Exact>
  __device__ __forceinline__ void stage(const sm80::WarpProduct<S>& product, Exact exact) const {
    const int lane = threadIdx.x % kWarpSize;
    float* first = sums_ + S::warp_part() * S::kPartFloats +
                   (S::warp_row() + lane / 4) * S::kLineFloats + S::warp_column() + lane % 4 * 2;
    bool is_finite = true;
    product.for_each_sum([&](int rows, int columns, float sum) {
      first[rows * S::kLineFloats + columns] = sum;
      is_finite &= isfinite(sum);
    });
    if constexpr (sm80::WarpProduct<S>::kIsSplit) {
      if (__syncthreads_and(is_finite)) return;
#pragma unroll 1
      for (int i = threadIdx.x; i < S::kRows * S::kColumns; i += S::kThreads) {
        const int row = i / S::kColumns, column = i % S::kColumns;
        float *place = sums_ + row * S::kLineFloats + column, total = 0;
        for (int part = 0; part < kParts; ++part) total += place[part * S::kPartFloats];
        if (isfinite(total)) continue;
        *place = exact(row, column);
        for (int part = 1; part < kParts; ++part) place[part * S::kPartFloats] = 0;
      }
    }
    __syncthreads();
  }

  // For all threads. Only if kIsFused does it look at `fusion`, or at the table's bias.
  template <class Out, bool kIsFused>
  __device__ __forceinline__ void store(const Target& target, const Fusion& fusion,
                                        const sm80::Inbox<S>& inbox) const {
    using Values = Pack<Out, kQuad>;
    // Neighbouring threads follow the output's grain.
    const bool is_planar = kIsFused && target.column_stride != 1;
    const auto line = [&](int pass) {
      const unsigned index = threadIdx.x + pass * S::kThreads;
      return is_planar ? index % S::kRows : index / kLineQuads;
    };
    const auto quad = [&](int pass) {
      const unsigned index = threadIdx.x + pass * S::kThreads;
      return is_planar ? index / S::kRows : index % kLineQuads;
    };
    const auto own_sums = [&](int pass) {
      const auto* first =
          reinterpret_cast<const float4*>(sums_ + line(pass) * S::kLineFloats) + quad(pass);
      return Adder::template sum_quads<kParts>(
          [&](int part) { return first[part * S::kPartFloats / kQuad]; });
    };
    const auto received_sums = [&](int pass) {
      return Adder::template sum_quads<sm80::kMaxCluster>(
          [&](int sender) { return sender < inbox.size() ? *inbox.slot(sender, pass) : float4{}; });
    };
    if (inbox.is_used() && !inbox.exchange(own_sums)) return;

#pragma unroll 1
    for (int first = 0; first < S::kPasses; first += kAtOnce) {
      Place places[kAtOnce];
      Values addends[kAtOnce] = {};
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        const int64_t row = tables_.rows[line(first + i)];
        const int column = quad(first + i) * kQuad;
        places[i] = {row + column * target.column_stride, target.column_stride,
                     row == kNoRow ? 0 : target.columns - column, !kIsFused || target.is_packed};
        if (kIsFused && fusion.residual) addends[i] = places[i].template load<Out>(fusion.residual);
      }
#pragma unroll
      for (int i = 0; i < kAtOnce; ++i) {
        using Floats = Pack<float, kQuad>;
        auto sums =
            bits_as<Floats>(inbox.is_used() ? received_sums(first + i) : own_sums(first + i));
        if constexpr (kIsFused) {
          const float4 bias = tables_.bias[quad(first + i)];
          sums = sums + bits_as<Floats>(bias) + Floats::from([&](int j) { return addends[i][j]; });
        }
        Values values = Values::from([&](int j) { return sums[j]; });
        if (kIsFused && fusion.activation != Activation::kNone) {
          if (fusion.kept) places[i].store(fusion.kept, values);
          // The activation sees rounded sums, as it does after torch's own convolution.
          const float4 rounded = {values[0], values[1], values[2], values[3]};
          sums = bits_as<Floats>(activated_quad<Out>(rounded, fusion.activation));
          values = Values::from([&](int j) { return sums[j]; });
        }
        places[i].store(target.out, values);
      }
    }
  }

 private:
  using Adder = sm80::StagedSums<S>;
  static constexpr int kParts = S::kCut.warps_k, kLineQuads = S::kColumns / kQuad;
  static constexpr int kAtOnce = std::min(S::kPasses, 4);
  static_assert(S::kPassRows <= S::kRows);

  struct Place {
    int64_t offset, stride;
    int columns;
    bool is_packed;

    template <class T>
    __device__ __forceinline__ Pack<T, kQuad> load(const void* tensor) const {
      const T* first = static_cast<const T*>(tensor) + offset;
      if (is_packed) return columns > 0 ? Pack<T, kQuad>::load(first) : Pack<T, kQuad>{};
      return Pack<T, kQuad>::from(
          [&](int j) { return j < columns ? static_cast<float>(first[j * stride]) : 0.f; });
    }

    template <class T>
    __device__ __forceinline__ void store(void* tensor, const Pack<T, kQuad>& values) const {
      using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;
      using Whole = std::conditional_t<sizeof(T) == 2, uint2, uint4>;
      T* first = static_cast<T*>(tensor) + offset;
      if (is_packed) return sm80::store_if(columns > 0, first, bits_as<Whole>(values));
#pragma unroll
      for (int j = 0; j < kQuad; ++j) {
        const uint32_t word = bits_as<uint32_t>(values.words[j * sizeof(T) / 4]);
        sm80::store_if(j < columns, first + j * stride,
                       static_cast<Bits>(word >> (j * sizeof(T) % 4 * 8)));
      }
    }
  };

  float* sums_;
  const Tables& tables_;
};

}  // namespace hpc::conv::portable
