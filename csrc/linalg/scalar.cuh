// One arithmetic for float, double and Complex. It includes nothing.
#pragma once

namespace hpc::linalg {

struct alignas(8) Complex {
  float re, im;
};

__device__ __forceinline__ Complex operator+(Complex a, Complex b) {
  return {a.re + b.re, a.im + b.im};
}

__device__ __forceinline__ Complex operator*(Complex a, float b) { return {a.re * b, a.im * b}; }

__device__ __forceinline__ double quotient(double a, double b) { return a / b; }

// A rough quotient of full range, corrected by its remainder. Exact quotients stay exact, and there
// is no call to the slow path of `/`, which costs registers and is taken for every zero.
__device__ __forceinline__ float quotient(float a, float b) {
  const auto rough_quotient = [b](float x) {
    asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(b));
    return x;
  };
  const float rough = rough_quotient(a);
  const float corrected = rough + rough_quotient(fmaf(-b, rough, a));
  return corrected == corrected ? corrected : rough;
}

// Scaled by a power of two, so that no square overflows and a / a is exactly 1.
__device__ __forceinline__ Complex quotient(Complex a, Complex b) {
  const int exponent = __float_as_int(fmaxf(fabsf(b.re), fabsf(b.im))) & 0x7f800000;
  const float scale = __int_as_float(max(0x7e800000 - exponent, 0x00800000));
  a = a * scale;
  b = b * scale;
  const float norm = fmaf(b.re, b.re, b.im * b.im);
  return {quotient(fmaf(a.re, b.re, a.im * b.im), norm),
          quotient(__fmul_rn(a.im, b.re) - __fmul_rn(a.re, b.im), norm)};
}

template <class T>
constexpr bool kIsComplex = false;
template <>
inline constexpr bool kIsComplex<Complex> = true;

template <class T>
__device__ __forceinline__ auto real_part(T x) {
  if constexpr (kIsComplex<T>) {
    return x.re;
  } else {
    return x;
  }
}

template <class T>
using Real = decltype(real_part(T{}));

template <class T>
__device__ __forceinline__ T conjugate(T x) {
  if constexpr (kIsComplex<T>) x.im = -x.im;
  return x;
}

// The size by which LAPACK chooses pivots.
template <class T>
__device__ __forceinline__ Real<T> magnitude(T x) {
  if constexpr (kIsComplex<T>) {
    return fabsf(x.re) + fabsf(x.im);
  } else {
    return fabs(x);
  }
}

// sum - a * b
template <class T>
__device__ __forceinline__ T minus_product(T sum, T a, T b) {
  if constexpr (kIsComplex<T>) {
    return {fmaf(a.im, b.im, fmaf(-a.re, b.re, sum.re)),
            fmaf(-a.im, b.re, fmaf(-a.re, b.im, sum.im))};
  } else {
    return fma(-a, b, sum);
  }
}

}  // namespace hpc::linalg
