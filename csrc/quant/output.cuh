// The general end of every quantized product: any activation, into any type, at any width.
#pragma once

#include "device/activation.cuh"
#include "quant/convert/coder.cuh"
#include "quant/output.h"

namespace hpc::quant {

constexpr int kRunLength = 8;

// Where a thread's values go. Only the first `count` are inside the matrix.
struct Run {
  int64_t offset;
  int step, count;
  bool is_whole;  // Whether they are all inside, neighbours, and aligned together.
};

class RunWriter {
 public:
  using Values = float[kRunLength];

  // After await_prior_kernels().
  __device__ __forceinline__ explicit RunWriter(const Output& output) : output_(output) {
    if (!output.scale) return;
    scale_ = *output.scale;
    reciprocal_ = 1.0f / scale_;
  }

  __device__ __forceinline__ void write(const Run& run, Values& values) const {
    activate_all(values);
    if (output_.type == Type::kBf16) return store(run, rounded<bf16>(values));
    if (output_.type == Type::kFp16) return store(run, rounded<fp16>(values));
    if (output_.type == Type::kFp32) return store(run, bits_as<Pack<uint32_t, 8>>(values));
    store(run, narrowed(values));
  }

  // The parts of `write`, for a caller that stores in a way of its own.
  template <int kCount>
  __device__ __forceinline__ void activate_all(float (&values)[kCount]) const {
    if (output_.activation == Activation::kNone) return;
    if (output_.type != Type::kFp32) {
      return with_activation(output_.activation, [&]<Activation kKind>() {
#pragma unroll
        for (float& value : values) value = activate<kKind, fp16>(value);
      });
    }
    // fp32's formulas are too long to unroll, so the values pass by a few at a time.
    constexpr int kAtOnce = kCount > kRunLength ? 4 : 2;
#pragma unroll 1
    for (int done = 0; done < kCount; done += kAtOnce) {
      float results[kAtOnce];
      with_activation(output_.activation, [&]<Activation kKind>() {
#pragma unroll
        for (int i = 0; i < kAtOnce; ++i) results[i] = activate<kKind, float>(values[i]);
      });
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        values[i] = i + kAtOnce < kCount ? values[(i + kAtOnce) % kCount] : results[i % kAtOnce];
      }
    }
  }

  template <int kCount>
  __device__ __forceinline__ Pack<uint32_t, kCount / 4> narrowed(
      const float (&values)[kCount]) const {
    const auto encode = [&](convert::Format format) {
      uint2 codes[kCount / convert::kOctet];
#pragma unroll
      for (int first = 0; first < kCount; first += convert::kOctet) {
        const auto octet = convert::Octet<float>::from([&](int i) { return values[first + i]; });
        codes[first / convert::kOctet] =
            convert::Coder{scale_, 0}.encode(octet, reciprocal_, format);
      }
      return bits_as<Pack<uint32_t, kCount / 4>>(codes);
    };
    if (output_.type == Type::kInt8) return encode(convert::Format::kInt8);
    if (output_.type == Type::kE4m3) return encode(convert::Format::kFp8);
    return encode(convert::Format::kFp8E5m2);
  }

 private:
  template <class T>
  static __device__ __forceinline__ Pack<uint32_t, 4> rounded(const Values& values) {
    return bits_as<Pack<uint32_t, 4>>(Pack<T>::from([&](int i) { return values[i]; }));
  }

  template <int kWords>
  __device__ __forceinline__ void store(const Run& run, const Pack<uint32_t, kWords>& bits) const {
    constexpr int kBytes = 4 * kWords / kRunLength;
    using Element = std::conditional_t<kBytes == 1, uint8_t,
                                       std::conditional_t<kBytes == 2, uint16_t, uint32_t>>;
    Element* first = static_cast<Element*>(output_.out) + run.offset;
    const uint32_t* words = bits.words;
    if (!run.is_whole) {
#pragma unroll
      for (int i = 0; i < kRunLength; ++i) {
        const Element element = words[i * kBytes / 4] >> i * kBytes % 4 * 8;
        if (i < run.count) first[int64_t{i} * run.step] = element;
      }
    } else if constexpr (kWords == 2) {
      __stwb(reinterpret_cast<uint2*>(first), {words[0], words[1]});
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        __stwb(reinterpret_cast<uint4*>(first) + i / 4,
               {words[i], words[i + 1], words[i + 2], words[i + 3]});
      }
    }
  }

  const Output& output_;
  float scale_ = 1, reciprocal_ = 1;
};

}  // namespace hpc::quant
