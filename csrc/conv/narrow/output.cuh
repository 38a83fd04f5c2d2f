// What follows a sum and its bias, once they are rounded: the residual, the activation, the store.
#pragma once

#include "conv/narrow/tiles.cuh"
#include "device/activation.cuh"

namespace hpc::conv::narrow {

// Of two pairs. NaN passes.
template <class T>
__device__ __forceinline__ uint32_t larger(uint32_t a, uint32_t b) {
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;
  return bits_as<uint32_t>(__hmax2_nan(bits_as<Pair>(a), bits_as<Pair>(b)));
}

struct Output {
  Image image;
  Fusion fusion;
  // Whether taking the larger of a value and `floor` is all there is to do.
  bool is_plain;

  Output(const Image& image, const Fusion& f)
      : image(image),
        fusion(f),
        is_plain(!f.residual && !f.kept &&
                 (f.activation == Activation::kNone || f.activation == Activation::kRelu)) {}

  template <class T>
  __device__ __forceinline__ uint32_t floor() const {
    return fusion.activation == Activation::kRelu ? 0 : pack_pair<T>(-INFINITY, -INFINITY);
  }

  template <class T>
  __device__ __forceinline__ float bias(int filter) const {
    const bool exists = fusion.bias && filter < image.channels;
    return exists ? static_cast<float>(static_cast<const T*>(fusion.bias)[filter]) : 0.f;
  }
};

// Any output, four values at a time, of which `count` exist.
template <class T>
__device__ __noinline__ void finish_quad(const Output& output, uint2 bits, int64_t offset,
                                         int stride, int count) {
  using Quad = Pack<T, 4>;
  const bool is_whole = stride == 1 && count >= 4 && offset % 4 == 0;
  const auto store = [&](void* tensor, const Quad& quad) {
    uint16_t* first = static_cast<uint16_t*>(tensor) + offset;
    if (is_whole) return sm80::store_if(true, first, bits_as<uint2>(quad));
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint16_t value = quad.words[i / 2] >> i % 2 * 16;
      sm80::store_if(i < count, first + int64_t{i} * stride, value);
    }
  };
  const Fusion fusion = output.fusion;
  Quad quad = bits_as<Quad>(bits);
  if (fusion.residual) {
    const uint16_t* first = static_cast<const uint16_t*>(fusion.residual) + offset;
    quad = quad + Quad{load_pair(first, stride, count),
                       load_pair(first + 2 * int64_t{stride}, stride, count - 2)};
  }
  if (fusion.activation != Activation::kNone) {
    if (fusion.kept) store(fusion.kept, quad);
    with_activation(fusion.activation, [&]<Activation kKind>() {
      quad = Quad::from([&](int i) { return activate<kKind, T>(quad[i]); });
    });
  }
  store(output.image.data, quad);
}

}  // namespace hpc::conv::narrow
