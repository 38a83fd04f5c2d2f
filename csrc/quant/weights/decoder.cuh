// Turns pairs of a weight's codes into pairs of T, in registers.
#pragma once

#include "device/pack.cuh"
#include "quant/weights/params.h"

namespace hpc::quant::weights {

// Both kinds of FP8 share their loops.
enum class Coding { kInt4, kInt8, kFp8 };

template <class Body>
__device__ __forceinline__ void with_coding(Format format, Body body) {
  if (format == Format::kInt4) return body.template operator()<Coding::kInt4>();
  if (format == Format::kInt8) return body.template operator()<Coding::kInt8>();
  body.template operator()<Coding::kFp8>();
}

// A lane works on two rows, its upper (0) and its lower one (1). A word of INT4 holds pair j in
// its nibbles j and j + 4; one of 8-bit codes holds two pairs in order.
template <class T, Coding kCoding>
class Decoder {
 public:
  static constexpr int kMiddle = kCoding == Coding::kInt4 ? 8 : 0;

  __device__ __forceinline__ explicit Decoder(Format format) : is_e4m3_(format == Format::kFp8) {}

  // Both rows' zero points, as `exact` takes them.
  static __device__ __forceinline__ uint32_t zeros(int upper, int lower) {
    constexpr int kExcess = kCoding == Coding::kInt4 ? (kIsBf16 ? 128 : 1024) : kIsBf16 ? 0 : 1152;
    return pack_pair<T>(upper + kExcess, lower + kExcess);
  }

  // As `scaled` takes it.
  static __device__ __forceinline__ uint32_t scale(float value) {
    if constexpr (!kSplitsScale) return __float_as_uint(value);
    const uint32_t leading = __float_as_uint(value) & 0xffff0000u;
    return pack_pair<T>(__uint_as_float(leading), value - __uint_as_float(leading));
  }

  // The codes less their zero point, which T holds without rounding. An integer's bits become the
  // last places of a float whose last place is 1.
  __device__ __forceinline__ uint32_t exact(uint32_t word, int pair, uint32_t zeros,
                                            int row) const {
    if constexpr (kCoding == Coding::kFp8) {
      const uint32_t halves = as_halves(word, pair);
      if constexpr (!kIsBf16) return halves;
      const float2 values = unpack_pair<fp16>(halves);
      return pack_pair<T>(values.x, values.y);
    }
    Pair codes;
    if constexpr (kCoding == Coding::kInt4) {
      codes = in_last_places(word >> 4 * pair, 0x000f000f);
    } else if constexpr (kIsBf16) {
      // Seven bits fit. The sign turns the 128 that is taken off into 256.
      const uint32_t bytes = __byte_perm(word, 0, pair ? 0x4342 : 0x4140);
      codes = __hsub2(in_last_places(bytes, 0x007f007f), in_last_places(bytes, 0x00800080));
    } else {
      codes = bits_as<Pair>(__byte_perm(word, 0, pair ? 0x4342 : 0x4140) ^ 0x64806480);
    }
    return bits_as<uint32_t>(__hsub2(codes, twice(zeros, row)));
  }

  // The weights themselves, rounded once.
  __device__ __forceinline__ uint32_t scaled(uint32_t word, int pair, uint32_t zeros, int row,
                                             uint32_t scale) const {
    if constexpr (kSplitsScale) {
      const Pair codes = bits_as<Pair>(exact(word, pair, zeros, row));
      return bits_as<uint32_t>(__hfma2(codes, twice(scale, 0), __hmul2(codes, twice(scale, 1))));
    }
    const float2 codes = unpack_pair<fp16>(kCoding == Coding::kFp8 ? as_halves(word, pair)
                                                                   : exact(word, pair, zeros, row));
    return pack_pair<T>(codes.x * __uint_as_float(scale), codes.y * __uint_as_float(scale));
  }

 private:
  static constexpr bool kIsBf16 = std::is_same_v<T, bf16>;
  // Two bf16 terms stand for a scale of any size. fp16 lacks the range, and goes through fp32.
  static constexpr bool kSplitsScale = kIsBf16 && kCoding != Coding::kFp8;
  using Pair = std::conditional_t<kIsBf16, __nv_bfloat162, __half2>;

  static __device__ __forceinline__ Pair twice(uint32_t halves, int which) {
    const Pair pair = bits_as<Pair>(halves);
    return which ? Pair(pair.y, pair.y) : Pair(pair.x, pair.x);
  }

  static __device__ __forceinline__ Pair in_last_places(uint32_t bits, uint32_t mask) {
    uint32_t result;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // (bits & mask) | power, which C++ makes two of.
        : "=r"(result)
        : "r"(bits), "r"(mask), "r"(kIsBf16 ? 0x43004300 : 0x64006400));
    return bits_as<Pair>(result);
  }

  __device__ __forceinline__ uint32_t as_halves(uint32_t word, int pair) const {
    uint32_t halves = __byte_perm(word, 0, pair ? 0x3424 : 0x1404);  // That is all for e5m2.
#if __CUDA_ARCH__ >= 890
    asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p cvt.rn.f16x2.e4m3x2 %0, %1; }"
        : "+r"(halves)
        : "h"(static_cast<uint16_t>(word >> 16 * pair)), "r"(int{is_e4m3_}));
    return halves;
#else
    // e4m3's NaN alone carries into the exponent's first bit.
    const uint32_t magnitudes = halves >> 1 & 0x3f803f80;
    const uint32_t small =
        magnitudes | (magnitudes + 0x00800080 & 0x40004000) | halves & 0x80008000;
    const __half2 values = __hmul2(bits_as<__half2>(small), __float2half2_rn(256.0f));
    return is_e4m3_ ? bits_as<uint32_t>(values) : halves;
#endif
  }

  const bool is_e4m3_;
};

}  // namespace hpc::quant::weights
