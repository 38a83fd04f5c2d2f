// Activations and their gradients in fp32. T is the type that the result will be rounded to: the
// 16-bit types take cheaper formulas, whose relative error stays far below that rounding.
#pragma once

#include <type_traits>

#include "core/activation.h"
#include "core/dtype.h"
#include "device/math.cuh"

namespace hpc {

template <class T>
__device__ __forceinline__ float logistic(float x) {
  if constexpr (sizeof(T) == 4) return 1.0f / (1.0f + expf(-x));
  return fast_reciprocal(1.0f + fast_exp2(-kLog2E * x));
}

// For 16-bit results, log2 of the tail is a minimax polynomial in |x| on [0, 6], which keeps
// falling beyond. The tail's relative error is 4e-4 for bf16 and 4e-6 for fp16.
template <class T>
__device__ __forceinline__ float normal_cdf(float x) {
  if constexpr (sizeof(T) == 4) return 0.5f * (1.0f + erff(0.70710678118654752f * x));
  const float tail =
      fast_exp2(std::is_same_v<T, bf16>
                    ? polynomial(fabsf(x), -1.0f, -1.14633477f, -0.470895569f, -0.0435743472f,
                                 0.00459385112f, -0.000209459462f)
                    : polynomial(fabsf(x), -1.0f, -1.15121437f, -0.458541586f, -0.0538909334f,
                                 0.00847684309f, -9.23184187e-4f, 6.07259038e-5f, -1.79376472e-6f));
  return x > 0.0f ? 1.0f - tail : tail;
}

// GELU's tanh form is x * logistic(x * (kGeluLinear + kGeluCubic * x^2)).
constexpr float kGeluLinear = 1.5957691216057308f;
constexpr float kGeluCubic = kGeluLinear * 0.044715f;

template <Activation kKind, class T>
__device__ __forceinline__ float activate(float x) {
  using enum Activation;
  if constexpr (kKind == kRelu) return x <= 0.0f ? 0.0f : x;  // NaN passes, unlike with fmaxf.
  if constexpr (kKind == kGelu) return x * normal_cdf<T>(x);
  if constexpr (kKind == kGeluTanh) return x * logistic<T>(x * (kGeluLinear + kGeluCubic * x * x));
  if constexpr (kKind == kSilu) return x * logistic<T>(x);
  if constexpr (kKind == kSigmoid) return logistic<T>(x);
  return x;
}

// The input's gradient. `saved` is the output for ReLU and the sigmoid, and otherwise the input.
template <Activation kKind, class T>
__device__ __forceinline__ float activation_gradient(float saved, float grad) {
  using enum Activation;
  const float x = saved;
  if constexpr (kKind == kRelu) return saved <= 0.0f ? 0.0f : grad;
  if constexpr (kKind == kSigmoid) return grad * (1.0f - saved) * saved;
  if constexpr (kKind == kGelu) {
    const float bell = sizeof(T) == 4 ? expf(-0.5f * x * x) : fast_exp2(-0.5f * kLog2E * x * x);
    return grad * (normal_cdf<T>(x) + 0.3989422804014327f * x * bell);
  }
  if constexpr (kKind == kGeluTanh) {
    const float inner = x * (kGeluLinear + kGeluCubic * x * x);
    // Where the gate is near 1, fp32 would notice the digits that 1 - gate loses.
    const float side = logistic<T>(sizeof(T) == 4 ? -fabsf(inner) : inner);
    const float gate = sizeof(T) == 4 && inner > 0.0f ? 1.0f - side : side;
    return grad * (gate + x * side * (1.0f - side) * (kGeluLinear + 3.0f * kGeluCubic * x * x));
  }
  if constexpr (kKind == kSilu) {
    const float gate = logistic<T>(x);
    return grad * gate * (1.0f + x * (1.0f - gate));
  }
  return grad;
}

// Branches once around a whole loop: with_activation(kind, [&]<Activation kKind>() { ... }).
template <class Body>
__device__ __forceinline__ void with_activation(Activation kind, Body&& body) {
  using enum Activation;
  if (kind == kNone) return body.template operator()<kNone>();
  if (kind == kGelu) return body.template operator()<kGelu>();
  if (kind == kRelu) return body.template operator()<kRelu>();
  if (kind == kSilu) return body.template operator()<kSilu>();
  if (kind == kGeluTanh) return body.template operator()<kGeluTanh>();
  body.template operator()<kSigmoid>();
}

}  // namespace hpc
