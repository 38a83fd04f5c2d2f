// Single-instruction approximations, good to about 2^-22. Subnormal results become zero.
#pragma once

namespace hpc {

constexpr float kLog2E = 1.4426950408889634f;

__device__ __forceinline__ float fast_exp2(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// `count / divisor`, exact for numbers of threads in a block, in a fifth of the instructions.
__device__ __forceinline__ unsigned thread_quotient(unsigned count, unsigned divisor) {
  return static_cast<unsigned>((count + 0.5f) * fast_reciprocal(divisor));
}

// Coefficients from the constant term up.
template <class... Higher>
__device__ __forceinline__ float polynomial(float x, float constant, Higher... higher) {
  if constexpr (sizeof...(higher) == 0) {
    return constant;
  } else {
    return fmaf(polynomial(x, higher...), x, constant);
  }
}

}  // namespace hpc
