// Neighbouring elements of a dense row, as bits. Those outside the matrix are zero.
#pragma once

#include "device/pack.cuh"
#include "sparse/structured/convert.h"

namespace hpc::sparse24 {

template <class Bits, int kCount>
struct alignas(kCount * sizeof(Bits) < 16 ? kCount * sizeof(Bits) : 16) DenseRun {
  Bits items[kCount];

  static __device__ __forceinline__ DenseRun load(const ConvertParams& params, int batch, int row,
                                                  int column) {
    DenseRun run{};
    if (row >= params.rows) return run;
    const Bits* first = params.source.at<Bits>(batch, row, column);
    const int64_t stride = params.source.strides.column;
    if (stride == 1 && is_whole(first, params.columns - column)) {
      return *reinterpret_cast<const DenseRun*>(first);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < params.columns - column) run.items[i] = first[i * stride];
    }
    return run;
  }

  __device__ __forceinline__ void store(const ConvertParams& params, int batch, int row,
                                        int column) const {
    if (row >= params.rows) return;
    Bits* first = static_cast<Bits*>(params.target) + index(params, batch, row, column);
    if (is_whole(first, params.columns - column)) return store_whole(first);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i < params.columns - column) first[i] = items[i];
    }
  }

  __device__ __forceinline__ void store_whole(void* first) const {
    if constexpr (sizeof(DenseRun) < 16) {
      *static_cast<DenseRun*>(first) = *this;
    } else {
      struct Quads {
        uint4 each[sizeof(DenseRun) / 16];
      };
      const auto quads = bits_as<Quads>(*this);
#pragma unroll
      for (int i = 0; i < sizeof(DenseRun) / 16; ++i) {
        __stwb(static_cast<uint4*>(first) + i, quads.each[i]);
      }
    }
  }

  static __device__ __forceinline__ int64_t index(const ConvertParams& params, int batch, int row,
                                                  int column) {
    return (int64_t{batch} * params.rows + row) * params.columns + column;
  }

  // Ordered as the absolute values are, with NaN last. One byte is an INT8, and more is a float.
  __device__ __forceinline__ uint32_t magnitude(int i) const {
    if constexpr (sizeof(Bits) == 1) return abs(static_cast<int8_t>(items[i]));
    return items[i] & static_cast<Bits>(~Bits{}) >> 1;
  }

 private:
  static __device__ __forceinline__ bool is_whole(const Bits* first, int left) {
    return left >= kCount && reinterpret_cast<uintptr_t>(first) % alignof(DenseRun) == 0;
  }
};

// Calls body<Bits, kGroup>(), with the number of elements of which half are kept.
template <class Body>
void dispatch_pattern(const ConvertParams& params, Body body) {
  if (params.type == quant::Type::kInt8) return body.template operator()<uint8_t, 4>();
  dispatch_value<2, 4>(params.is_in_pairs ? 2 : 4, [&]<int kGroup>() {
    if (params.type == quant::Type::kFp32) return body.template operator()<uint32_t, kGroup>();
    body.template operator()<uint16_t, kGroup>();
  });
}

}  // namespace hpc::sparse24
