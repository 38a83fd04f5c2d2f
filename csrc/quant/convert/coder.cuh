// From values to codes and back, to the same bits as hpc_ops/quant/reference.py.
#pragma once

#include <cuda_fp8.h>

#include <cfloat>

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

// One block's scale and zero point.
struct Coder {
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
    float extent = Range::larger(range.above, range.below);
    float levels = is_int4 ? 7 : format == kInt8 ? 127 : format == kFp8 ? 448 : 57344;
    if (coded.zero_point) {
      extent = __fadd_rn(__fmul_rn(range.above, 0.5f), __fmul_rn(range.below, 0.5f));
      levels = is_int4 ? 7.5f : 127.5f;
    }
    const float scale = Range::larger(extent / levels, FLT_MIN);
    if (!coded.zero_point) return {scale, is_int4 ? kInt4Middle : 0};
    const int steps = __float2int_rn(range.below / scale);
    return {scale, is_int4 ? min(steps, kInt4Highest) : min(steps + INT8_MIN, INT8_MAX)};
  }

  __device__ __forceinline__ void publish(const Coded& coded, int64_t block) const {
    coded.scale[block] = scale;
    if (coded.zero_point) coded.zero_point[block] = zero;
  }

  // `reciprocal` is the scale's, rounded to nearest.
  template <class T>
  __device__ __forceinline__ Codes encode(const Octet<T>& values, float reciprocal,
                                          Format format) const {
    float steps[kOctet];
#pragma unroll
    for (int i = 0; i < kOctet; ++i) {
      // One correction rounds the product as a division would. Infinity must skip it.
      const float rough = values[i] * reciprocal;
      const float exact = fmaf(-fmaf(rough, scale, -values[i]), reciprocal, rough);
      steps[i] = fabsf(rough) < 1e6f ? exact : rough;
    }
    const auto each_pair = [&](auto convert) {
      const auto four = [&](int i) {
        return __byte_perm(convert(steps[i], steps[i + 1]), convert(steps[i + 2], steps[i + 3]),
                           0x5410);
      };
      return Codes{four(0), four(4)};
    };
    if (format == Format::kInt8) {
      return each_pair([&](float first, float second) {
        uint32_t pair;
        asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, 0;"
            : "=r"(pair)
            : "r"(whole(second)), "r"(whole(first)));
        return pair;
      });
    }
    if (format == Format::kFp8) {
      return each_pair([](float a, float b) { return to_fp8_pair<__NV_E4M3>(a, b); });
    }
    if (format == Format::kFp8E5m2) {
      return each_pair([](float a, float b) { return to_fp8_pair<__NV_E5M2>(a, b); });
    }
    const auto nibble = [&](float step) { return max(min(whole(step), kInt4Highest), 0); };
    return each_pair([&](float a, float b) { return nibble(a) | nibble(b) << 8; });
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
  // Saturates at 16 bits, so that adding the zero point cannot overflow. NaN gives zero.
  __device__ __forceinline__ int whole(float step) const {
    int16_t rounded;
    asm("cvt.rni.s16.f32 %0, %1;" : "=h"(rounded) : "f"(step));
    return rounded + zero;
  }
};

// Writes one octet, if it is inside the matrix. The whole warp calls it, with the octets of a run
// `lane_step` lanes apart.
template <class T>
__device__ __forceinline__ void emit(const Coded& out, const Coder& coder, float reciprocal,
                                     const Octet<T>& values, int64_t row, bool has_row, int column,
                                     int columns, int lane_step) {
  const Codes codes = coder.encode(values, reciprocal, out.format);
  const int count = has_row ? columns - column : 0;
  const int64_t start = row * out.stride;
  uint8_t* bytes = static_cast<uint8_t*>(out.data) + start;
  if (out.restores) {
    store_octet(static_cast<T*>(out.data) + start + column, count,
                coder.decode<T>(codes, out.format));
  } else if (out.format == Format::kInt4) {
    const uint32_t word = run_word(codes, count, lane_step);
    if (has_row && column / 2 < out.stride) *reinterpret_cast<uint32_t*>(bytes + column / 2) = word;
  } else {
    store_codes(bytes + column, count, codes);
  }
}

}  // namespace hpc::quant::convert
