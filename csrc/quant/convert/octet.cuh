// Moves eight neighbours of a row: at once where they are aligned, and one by one elsewhere.
// `count` is the number of columns from the first of them to the row's end, and may be negative.
#pragma once

#include "device/pack.cuh"
#include "device/unaligned.cuh"

namespace hpc::quant::convert {

constexpr int kOctet = 8;

template <class T>
using Octet = Pack<T, kOctet>;

// Eight codes, a byte each.
using Codes = uint2;

template <class Whole>
__device__ __forceinline__ bool moves_at_once(const void* address, int count) {
  return count >= kOctet && reinterpret_cast<uintptr_t>(address) % alignof(Whole) == 0;
}

// Loads from each `address(index)`, with zeros past a row's end. The addresses lie whole octets and
// whole `stride`s apart in rows of `columns`, so one test serves for all.
template <class T, int kCount, class Address, class Count>
__device__ __forceinline__ void load_octets(Octet<T> (&octets)[kCount], int64_t stride, int columns,
                                            Address address, Count count) {
  const uintptr_t bits = reinterpret_cast<uintptr_t>(address(0)) | stride * sizeof(T);
  if (bits % alignof(Octet<T>) == 0 && columns % kOctet == 0) {
#pragma unroll
    for (int index = 0; index < kCount; ++index) {
      octets[index] = count(index) > 0 ? Octet<T>::load(address(index)) : Octet<T>{};
    }
    return;
  }
#pragma unroll
  for (int index = 0; index < kCount; ++index) {
    UnalignedPack<T, kOctet> covering;
    covering.load_first(address(index), count(index));
    octets[index] = covering.get();
    if (count(index) >= kOctet) continue;
    octets[index] = Octet<T>::from([&](int i) { return i < count(index) ? octets[index][i] : 0; });
  }
}

template <class T>
__device__ __forceinline__ void store_octet(T* address, int count, const Octet<T>& values) {
  if (moves_at_once<Octet<T>>(address, count)) return values.store(address);
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i < count) address[i] = static_cast<T>(values[i]);
  }
}

__device__ __forceinline__ Codes load_codes(const uint8_t* address, int count) {
  if (moves_at_once<Codes>(address, count)) return *reinterpret_cast<const Codes*>(address);
  uint64_t bytes = 0;
#pragma unroll
  for (int i = 0; i < kOctet; ++i) {
    if (i < count) bytes |= uint64_t{address[i]} << 8 * i;
  }
  return bits_as<Codes>(bytes);
}

__device__ __forceinline__ void store_codes(uint8_t* address, int count, Codes codes) {
  if (moves_at_once<Codes>(address, count)) {
    *reinterpret_cast<Codes*>(address) = codes;
    return;
  }
  uint64_t bytes = bits_as<uint64_t>(codes);
  if (count >= kOctet) {
    // Three aligned pairs, and around them a fourth or two single bytes.
    const int odd = reinterpret_cast<uintptr_t>(address) % 2;
    uint16_t* pairs = reinterpret_cast<uint16_t*>(address + odd);
#pragma unroll
    for (int i = 0; i < 3; ++i) pairs[i] = bytes >> 8 * odd >> 16 * i;
    address[odd ? 0 : 6] = odd ? codes.x : codes.y >> 16;
    address[7] = codes.y >> 24;
    return;
  }
#pragma unroll 1
  for (int i = 0; i < count; ++i, bytes >>= 8) address[i] = bytes;
}

// INT4 lies as hpc_ops/quant/packing.py says: four octets make a run of four words, and each word
// has a pair of codes from each octet, 16 bits apart.
constexpr int kRunOctets = 4;
constexpr uint32_t kNibblePair = 0x000f000f;

__device__ __forceinline__ Codes load_nibbles(const uint8_t* row, int column) {
  const uint8_t* run = row + column / (kRunOctets * kOctet) * 16;
  const int shift = column / kOctet % kRunOctets * 4;
  const auto four = [&](Codes words) {
    return __byte_perm(words.x >> shift & kNibblePair, words.y >> shift & kNibblePair, 0x6420);
  };
  return {four(load_codes(run, kOctet)), four(load_codes(run + 8, kOctet))};
}

// This lane's word of the run whose octets are in lanes `lane_step` apart. The whole warp calls it.
__device__ __forceinline__ uint32_t run_word(Codes codes, int count, int lane_step) {
  if (count < kOctet) {
    const uint64_t kept = (uint64_t{1} << 8 * max(count, 0)) - 1;
    codes = bits_as<Codes>((bits_as<uint64_t>(codes) & kept) | (0x0808080808080808 & ~kept));
  }
  const auto pairs = [](uint32_t four) {
    return __byte_perm(four, 0, 0x4140) | __byte_perm(four, 0, 0x4342) << 4;
  };
  const uint32_t own = pairs(codes.x) | pairs(codes.y) << 8;
  const int lane = threadIdx.x % kWarpSize, within = lane & (kRunOctets - 1) * lane_step;
  const int shift = (within >> (__ffs(lane_step) - 1)) * 4;
  uint32_t word = 0;
#pragma unroll
  for (int octet = 0; octet < kRunOctets; ++octet) {
    const uint32_t other = __shfl_sync(kFullWarp, own, lane - within + octet * lane_step);
    word |= (other >> shift & kNibblePair) << 4 * octet;
  }
  return word;
}

}  // namespace hpc::quant::convert
