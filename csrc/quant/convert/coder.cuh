// From values to codes and back, to the same bits as hpc_ops/quant/reference.py.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

#include "device/math.cuh"
#include "quant/convert/coded.h"
#include "quant/convert/octet.cuh"

namespace hpc::quant::convert {

// How far values reach above and below zero. NaN spreads, and its bits order above all others.
struct Range {
  float above, below;

  static __device__ __forceinline__ float larger(float first, float second) {
    float result;
    asm("max.NaN.f32 %0, %1, %2;" : "=f"(result) : "f"(first), "f"(second));
    return result;
  }

  __device__ __forceinline__ float reach() const { return larger(above, below); }

  static __device__ __forceinline__ Range identity() { return {}; }
  static __device__ __forceinline__ Range merge(Range first, Range second) {
    return {larger(first.above, second.above), larger(first.below, second.below)};
  }

  template <class T>
  static __device__ __forceinline__ Range of(const Octet<T>& values) {
    if constexpr (Octet<T>::kPaired) {
      using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
      Pair most = bits_as<Pair>(values.words[0]), least = most;
#pragma unroll
      for (int i = 1; i < kOctet / 2; ++i) {
        most = __hmax2_nan(most, bits_as<Pair>(values.words[i]));
        least = __hmin2_nan(least, bits_as<Pair>(values.words[i]));
      }
      const float2 high = unpack_pair<T>(bits_as<uint32_t>(most));
      const float2 low = unpack_pair<T>(bits_as<uint32_t>(least));
      return merge(identity(), merge({high.x, -low.x}, {high.y, -low.y}));
    } else {
      Range range = identity();
#pragma unroll
      for (int i = 0; i < kOctet; ++i) range = merge(range, {values[i], -values[i]});
      return range;
    }
  }
};

// Before Ada these conversions are long routines, not worth a copy at each use.
#if __CUDA_ARCH__ >= 890
#define HPC_FP8_CONVERSION __forceinline__
#else
#define HPC_FP8_CONVERSION __noinline__
#endif

template <__nv_fp8_interpretation_t kKind>
__device__ HPC_FP8_CONVERSION uint32_t to_fp8_pair(float first, float second) {
  return __nv_cvt_float2_to_fp8x2({first, second}, __NV_SATFINITE, kKind);
}

template <__nv_fp8_interpretation_t kKind>
__device__ HPC_FP8_CONVERSION float2 from_fp8_pair(uint16_t pair) {
  return __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, kKind));
}

template <class Body>
__device__ __forceinline__ void with_byte_format(Format format, Body body) {
  if (format == Format::kInt8) return body.template operator()<Format::kInt8>();
  if (format == Format::kFp8) return body.template operator()<Format::kFp8>();
  body.template operator()<Format::kFp8E5m2>();
}

// One block's scale and zero point.
struct alignas(8) Coder {
  static constexpr int kInt4Middle = 8, kInt4Highest = 15;

  float scale;
  int zero;

  static __device__ __forceinline__ Coder given(const Coded& coded, int64_t block) {
    const int middle = coded.format == Format::kInt4 ? kInt4Middle : 0;
    return {coded.scale[block], coded.zero_point ? coded.zero_point[block] : middle};
  }

  static __device__ __forceinline__ Coder found(const Coded& coded, Range range) {
    using enum Format;
    const Format format = coded.format;
    const bool is_int4 = format == kInt4;
    if (!coded.zero_point) {
      const float levels = is_int4 ? 7 : format == kInt8 ? 127 : format == kFp8 ? 448 : 57344;
      return {scale_of(range.reach(), levels), is_int4 ? kInt4Middle : 0};
    }
    const float half = __fadd_rn(__fmul_rn(range.above, 0.5f), __fmul_rn(range.below, 0.5f));
    const float scale = scale_of(half, is_int4 ? 7.5f : 127.5f);
    const int steps = __float2int_rn(quotient(range.below, scale, fast_reciprocal(scale)));
    return {scale, is_int4 ? min(steps, kInt4Highest) : min(steps + INT8_MIN, INT8_MAX)};
  }

  __device__ __forceinline__ void publish(const Coded& coded, int64_t block) const {
    coded.scale[block] = scale;
    if (coded.zero_point) coded.zero_point[block] = zero;
  }

  // `reciprocal` is the scale's, to a rounding or two. `bounded` says that the scale was found from
  // these values, so that no quotient is infinite.
  template <class T>
  __device__ __forceinline__ Codes encode(const Octet<T>& values, float reciprocal, Format format,
                                          bool bounded = false) const {
    float steps[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) steps[i] = quotient(values[i], scale, reciprocal);
    if (!bounded) {
#pragma unroll
      for (int i = 0; i < kOctet; ++i) {
        // Past every format's range, and far from overflow when a zero point is added.
        constexpr float kFar = 1e6f;
        const float rough = values[i] * reciprocal;
        if (fabsf(rough) > kFar) steps[i] = copysignf(kFar, rough);
      }
    }
    Codes codes;
    const auto pack = [&]<Format kFormat>() {
      const auto four = [&](int i) {
        return __byte_perm(pair<kFormat>(steps[i], steps[i + 1]),
                           pair<kFormat>(steps[i + 2], steps[i + 3]), 0x5410);
      };
      codes = {four(0), four(4)};
    };
    if (format == Format::kInt4) {
      pack.template operator()<Format::kInt4>();
    } else {
      with_byte_format(format, pack);
    }
    return codes;
  }

  template <class T>
  __device__ __forceinline__ Octet<T> decode(Codes codes, Format format) const {
    float2 pairs[kOctet / 2];
    const auto each_pair = [&](auto convert) {
#pragma unroll
      for (int i = 0; i < kOctet / 2; ++i) {
        pairs[i] = convert((i < 2 ? codes.x : codes.y) >> i % 2 * 16);
      }
    };
    if (format == Format::kFp8) {
      each_pair([](uint32_t pair) { return from_fp8_pair<__NV_E4M3>(pair); });
    } else if (format == Format::kFp8E5m2) {
      each_pair([](uint32_t pair) { return from_fp8_pair<__NV_E5M2>(pair); });
    } else {
      // A byte in the low bits of 2^23 is a float, without the slow conversion unit.
      const float origin = 0x1p23f + (zero - INT8_MIN);
      each_pair([&](uint32_t pair) {
        const auto lifted = [&](int choice) {
          return __uint_as_float(__byte_perm(pair ^ 0x8080, 0x4b000000, choice)) - origin;
        };
        return float2{lifted(0x7440), lifted(0x7441)};
      });
    }
    return Octet<T>::from([&](int i) { return (i % 2 ? pairs[i / 2].y : pairs[i / 2].x) * scale; });
  }

 private:
  // One correction rounds the product as a division would, if it is finite.
  static __device__ __forceinline__ float quotient(float value, float divisor, float reciprocal) {
    const float rough = value * reciprocal;
    return fmaf(-fmaf(rough, divisor, -value), reciprocal, rough);
  }

  static __device__ __forceinline__ float scale_of(float extent, float levels) {
    return Range::larger(quotient(extent, levels, fast_reciprocal(levels)), FLT_MIN);
  }

  // Two codes, in the low bytes. An integer format takes NaN for zero.
  template <Format kFormat>
  __device__ __forceinline__ uint32_t pair(float first, float second) const {
    if constexpr (kFormat == Format::kFp8) return to_fp8_pair<__NV_E4M3>(first, second);
    if constexpr (kFormat == Format::kFp8E5m2) return to_fp8_pair<__NV_E5M2>(first, second);
    const int low = __float2int_rn(first) + zero, high = __float2int_rn(second) + zero;
    if constexpr (kFormat == Format::kInt4) {
      return __vimin_s32_relu(low, kInt4Highest) | __vimin_s32_relu(high, kInt4Highest) << 8;
    }
    uint32_t both;
    asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;" : "=r"(both) : "r"(high), "r"(low));
    return both;
  }
};

// Where an octet goes, and under which scale.
struct Destination {
  int64_t row_start;  // In elements of the data.
  int column;
  bool has_row;
  Coder coder;
};

// Writes those of the first `used` octets that are inside the matrix, each to `destination(index)`.
// The whole warp calls it, with the octets of an INT4 run `lane_step` lanes apart.
template <class T, int kCount, class Locate>
__device__ __forceinline__ void emit(const Coded& out, const Octet<T> (&octets)[kCount], int used,
                                     int columns, int lane_step, bool measured,
                                     Locate destination) {
  uint8_t* bytes = static_cast<uint8_t*>(out.data);
  const auto each = [&](auto visit) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      if (index >= used) break;
      const Destination to = destination(index);
      visit(octets[index], to, to.has_row ? columns - to.column : 0);
    }
  };
  // The usual case has straight code to itself, since instructions would limit its speed.
  if (measured && !out.restores && out.format != Format::kInt4 && columns % kOctet == 0) {
    return with_byte_format(out.format, [&]<Format kFormat>() {
      each([&](const Octet<T>& values, const Destination& to, int count) {
        const Codes codes = to.coder.encode(values, fast_reciprocal(to.coder.scale), kFormat, true);
        if (count > 0) *reinterpret_cast<Codes*>(bytes + to.row_start + to.column) = codes;
      });
    });
  }
  each([&](const Octet<T>& values, const Destination& to, int count) {
    const Codes codes =
        to.coder.encode(values, fast_reciprocal(to.coder.scale), out.format, measured);
    if (out.restores) {
      store_octet(static_cast<T*>(out.data) + to.row_start + to.column, count,
                  to.coder.decode<T>(codes, out.format));
    } else if (out.format == Format::kInt4) {
      const uint32_t word = run_word(codes, count, lane_step);
      if (to.has_row && to.column / 2 < out.stride) {
        *reinterpret_cast<uint32_t*>(bytes + to.row_start + to.column / 2) = word;
      }
    } else {
      store_codes(bytes + to.row_start + to.column, count, codes);
    }
  });
}

}  // namespace hpc::quant::convert
