// Loads the weights or biases that go with a pack of a row.
#pragma once

#include "device/row_share.cuh"

namespace hpc {

// The 16 bytes from any `offset` on, out of the two aligned packs around them. Those outside the
// `count` elements that there are get arbitrary values.
template <class W>
__device__ __forceinline__ Pack<W> load_unaligned(const W* values, int offset, int count) {
  constexpr int kSize = kPackSize<W>;
  const int aligned = offset & -kSize;
  uint32_t words[8];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const bool exists = static_cast<unsigned>(aligned + half * kSize) < unsigned(count);
    const Pack<W> pack = exists ? Pack<W>::load(values + aligned + half * kSize) : Pack<W>{};
    memcpy(words + 4 * half, &pack, sizeof(pack));
  }
  const unsigned bytes = static_cast<unsigned>(offset) % kSize * sizeof(W);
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

// An absent parameter is `neutral` throughout.
template <class W, class T, int kPacks, bool kRagged>
__device__ __forceinline__ auto load_parameter(const void* parameter, float neutral,
                                               const RowShare<T, kPacks, kRagged>& share,
                                               int slot) {
  constexpr int kSize = kPackSize<T>;
  const W* values = computed_once(static_cast<const W*>(parameter) + share.start);
  const bool present = parameter && share.covers(slot);
  Pack<W, kSize> pack = Pack<W, kSize>::from([&](int) { return neutral; });
  if constexpr (kRagged) {
    if (!present) return pack;
    Pack<W> pieces[kSize / kPackSize<W>];
#pragma unroll
    for (int i = 0; i < kSize / kPackSize<W>; ++i) {
      pieces[i] = load_unaligned(values, share.offset(slot) + i * kPackSize<W>, share.count);
    }
    return bits_as<Pack<W, kSize>>(pieces);
  } else {
    if (present) pack = Pack<W, kSize>::load(values + share.offset(slot));
    return pack;
  }
}

}  // namespace hpc
