// What the sums of every sparse product meet on their way out.
#pragma once

#include "quant/output.cuh"
#include "sparse/structured/product.h"

namespace hpc::sparse24 {

using quant::kRunLength;
using RunValues = quant::RunWriter::Values;

// Calls body<T>() with the type of the elements.
template <class Body>
__device__ __forceinline__ void with_type(Type type, Body body) {
  if (type == Type::kBf16) return body.template operator()<bf16>();
  if (type == Type::kFp16) return body.template operator()<fp16>();
  if (type == Type::kFp32) return body.template operator()<float>();
  body.template operator()<int8_t>();
}

// Channels past the last one read as that one.
template <int kCount, class Channel>
__device__ __forceinline__ void load_term(float (&values)[kCount], const Term& term, int batch,
                                          int channels, Channel channel) {
#pragma unroll
  for (float& value : values) value = term.constant;
  if (!term.data) return;
  with_type(term.type, [&]<class T>() {
    if constexpr (sizeof(T) > 1) {
      const T* first = static_cast<const T*>(term.data) + batch * term.batch_stride;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = static_cast<float>(first[min(channel(i), channels - 1) * term.stride]);
      }
    }
  });
}

__device__ __forceinline__ float as_float(float sum) { return sum; }
__device__ __forceinline__ float as_float(uint32_t sum) { return static_cast<int>(sum); }

// NaN passes.
__device__ __forceinline__ float bounded_relu(const Product& product, float x) {
  // Written as a choice, it becomes a branch for each value.
  asm("{ .reg .pred low; setp.le.f32 low, %0, %1; min.NaN.f32 %0, %0, %2;\n"
      "selp.f32 %0, 0f00000000, %0, low; }"
      : "+f"(x)
      : "f"(product.threshold), "f"(product.upper_bound));
  return x;
}

__device__ __forceinline__ void activate_run(const Product& product, RunValues& values) {
  with_activation(product.activation, [&]<Activation kKind>() {
#pragma unroll
    for (float& value : values) {
      if constexpr (kKind == Activation::kRelu) {
        value = bounded_relu(product, value);
      } else if constexpr (kKind != Activation::kNone) {
        value = product.scale * activate<kKind, fp16>(value);
      }
    }
  });
}

__device__ __forceinline__ int bytes_of(Type type) {
  return type == Type::kFp32 ? 4 : type == Type::kInt8 ? 1 : 2;
}

// Takes neighbouring channels of a token, already with `alpha` and the bias. The first is inside.
__device__ __forceinline__ void finish_run(const Product& product, int batch, int token,
                                           int channel, RunValues& values) {
  const int n = product.size.n;
  const quant::Run run{(int64_t{batch} * product.size.m + token) * n + channel, 1, n - channel,
                       n % kRunLength == 0};
  if (product.residual) {
    RunValues beta;
    load_term(beta, product.beta, batch, n, [&](int i) { return channel + i; });
    with_type(product.out_type, [&]<class T>() {
      const T* first = static_cast<const T*>(product.residual) + run.offset;
      if (run.is_whole) {
        const auto pack = Pack<T, kRunLength>::load(first);
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) values[i] += beta[i] * pack[i];
      } else {
#pragma unroll
        for (int i = 0; i < kRunLength; ++i) {
          if (i < run.count) values[i] += beta[i] * static_cast<float>(first[i]);
        }
      }
    });
  }
  activate_run(product, values);
  const Type type = product.out_type < Type::kInt8 ? product.out_type : Type::kInt8;
  const quant::Output output{product.out, nullptr, nullptr, Activation::kNone, type, type};
  quant::RunWriter(output).write(run, values);
}

// For a tile that ends in shared memory, where a line is a token's.
struct alignas(16) StagedEnd {
  static constexpr int kMostRows = 2 * kSlabRows;
  float alpha[kMostRows], bias[kMostRows];

  // For a thread with an index of its own, before a barrier.
  __device__ __forceinline__ void load(const Product& product, int batch, int row, int index) {
    float scale[1], addend[1];
    const auto channel = [&](int) { return row + index; };
    load_term(scale, product.alpha, batch, product.size.n, channel);
    load_term(addend, product.bias, batch, product.size.n, channel);
    alpha[index] = scale[0];
    bias[index] = addend[0];
  }

  // A warp's 16 rows, as the tensor cores leave them.
  template <class Sum, int kValues>
  static __device__ __forceinline__ void stage(Sum* corner, int line, const Sum (&sums)[kValues]) {
    const int lane = threadIdx.x % kWarpSize;
    Sum* first = corner + lane % 4 * 2 * line + lane / 4;
#pragma unroll
    for (int i = 0; i < kValues; ++i) first[(i / 4 * 8 + i % 2) * line + i / 2 % 2 * 8] = sums[i];
  }

  template <class Sum>
  __device__ __forceinline__ void finish(const Product& product, int batch, int token, int row,
                                         int column, const Pack<Sum, kRunLength>& sums) const {
    RunValues values;
#pragma unroll
    for (int i = 0; i < kRunLength; ++i) {
      values[i] = fmaf(as_float(sums.words[i]), alpha[column + i], bias[column + i]);
    }
    finish_run(product, batch, token, row + column, values);
  }
};

}  // namespace hpc::sparse24
