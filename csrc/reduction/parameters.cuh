// Loads the weights or biases that go with a pack of a row.
#pragma once

#include "device/pack.cuh"

namespace hpc {

// The 16 bytes from any `column` on, out of the two aligned packs around them. Columns outside
// the `width` that there are get arbitrary values.
template <class W>
__device__ __forceinline__ Pack<W> load_unaligned(const W* parameter, int64_t column,
                                                  int64_t width) {
  constexpr int kSize = kPackSize<W>;
  const int64_t aligned = column & -kSize;
  uint32_t words[8];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t first = aligned + half * kSize;
    const bool exists = static_cast<uint64_t>(first) < static_cast<uint64_t>(width);
    const Pack<W> pack = exists ? Pack<W>::load(parameter + first) : Pack<W>{};
    memcpy(words + 4 * half, &pack, sizeof(pack));
  }
  const unsigned bytes = static_cast<unsigned>(column) % kSize * sizeof(W);
#pragma unroll
  for (int i = 0; i < 6; ++i) words[i] = bytes & 8 ? words[i + 2] : words[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) words[i] = bytes & 4 ? words[i + 1] : words[i];
  if constexpr (sizeof(W) == 2) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = __funnelshift_r(words[i], words[i + 1], bytes * 8);
  }
  return bits_as<Pack<W>>(uint4{words[0], words[1], words[2], words[3]});
}

// `column` is a multiple of kSize unless kRagged. An absent parameter is `neutral` throughout.
template <class W, int kSize, bool kRagged>
__device__ __forceinline__ Pack<W, kSize> load_parameter(const void* parameter, int64_t column,
                                                         int64_t width, float neutral) {
  if (parameter == nullptr) return Pack<W, kSize>::from([&](int) { return neutral; });
  const W* values = static_cast<const W*>(parameter);
  if constexpr (kRagged) {
    Pack<W> pieces[kSize / kPackSize<W>];
#pragma unroll
    for (int i = 0; i < kSize / kPackSize<W>; ++i) {
      pieces[i] = load_unaligned(values, column + i * kPackSize<W>, width);
    }
    return bits_as<Pack<W, kSize>>(pieces);
  } else {
    return Pack<W, kSize>::load(values + column);
  }
}

}  // namespace hpc
