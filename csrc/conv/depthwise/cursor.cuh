// Walks down some adjacent columns of a plane, and never touches what lies outside it. The accesses
// are spelled in PTX: from C++ they get branches, and four times the address arithmetic.
#pragma once

#include <utility>

#include "tile/sm80/instructions.cuh"

namespace hpc::conv::depthwise {

// One or two channels of a place, in a register.
template <class T, int kChannels>
struct Word {
  uint32_t bits;

  static __device__ __forceinline__ Word from(const float (&values)[kChannels]) {
    if constexpr (sizeof(T) == 4) return {__float_as_uint(values[0])};
    return {pack_pair<T>(values[0], values[kChannels - 1])};
  }

  // Converts here and now: the compiler would rather do it again at each use.
  __device__ __forceinline__ void to(float (&values)[kChannels]) const {
    const float2 pair = sizeof(T) == 4 ? float2{__uint_as_float(bits)} : unpack_pair<T>(bits);
#pragma unroll
    for (int c = 0; c < kChannels; ++c) {
      values[c] = c ? pair.y : pair.x;
      asm volatile("" : "+f"(values[c]));
    }
  }
};

#define HPC_IF(instruction) "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p " instruction "; }"

// Columns at any distance, which is in bytes.
struct InGlobal {
  char* at;
  int64_t row_stride;
  unsigned column_stride;

  // Both accesses move on to the next column.
  template <int kBytes>
  __device__ __forceinline__ void load(unsigned wanted, uint32_t& bits) {
    if constexpr (kBytes == 2) {
      asm volatile(HPC_IF("ld.global.L2::128B.u16 %0, [%2]") : "+r"(bits) : "r"(wanted), "l"(at));
    } else {
      asm volatile(HPC_IF("ld.global.L2::128B.b32 %0, [%2]") : "+r"(bits) : "r"(wanted), "l"(at));
    }
    step();
  }

  template <int kBytes>
  __device__ __forceinline__ void store(unsigned wanted, uint32_t bits) {
    if constexpr (kBytes == 2) {
      asm volatile(HPC_IF("st.global.u16 [%2], %0")::"r"(bits), "r"(wanted), "l"(at));
    } else {
      asm volatile(HPC_IF("st.global.b32 [%2], %0")::"r"(bits), "r"(wanted), "l"(at));
    }
    step();
  }

  __device__ __forceinline__ void step() {
    at += column_stride;
    sm80::compute_now(at);  // Or every column's offset is kept in registers.
  }

  __device__ __forceinline__ void request(unsigned wanted, int offset, int rows_ahead) const {
    const char* line = at + rows_ahead * row_stride + offset;
    asm volatile(HPC_IF("prefetch.global.L2 [%0]")::"l"(line), "r"(wanted));
  }
};

// Columns side by side.
struct InShared {
  uint32_t at;
  int row_stride;

  template <int kBytes>
  __device__ __forceinline__ void load(unsigned wanted, uint32_t& bits) {
    const uint32_t address = std::exchange(at, at + kBytes);
    if constexpr (kBytes == 2) {
      asm volatile(HPC_IF("ld.shared.u16 %0, [%2]") : "+r"(bits) : "r"(wanted), "r"(address));
    } else {
      asm volatile(HPC_IF("ld.shared.b32 %0, [%2]") : "+r"(bits) : "r"(wanted), "r"(address));
    }
  }

  template <int kBytes>
  __device__ __forceinline__ void store(unsigned wanted, uint32_t bits) {
    const uint32_t address = std::exchange(at, at + kBytes);
    if constexpr (kBytes == 2) {
      asm volatile(HPC_IF("st.shared.u16 [%2], %0")::"r"(bits), "r"(wanted), "r"(address));
    } else {
      asm volatile(HPC_IF("st.shared.b32 [%2], %0")::"r"(bits), "r"(wanted), "r"(address));
    }
  }
};

#undef HPC_IF

template <class Space, int kCount>
struct Cursor {
  Space place;
  int row, rows;
  unsigned columns;  // A bit for each that exists.

  // `place` is that of (`row`, `column`), which may lie outside the plane.
  __device__ Cursor(Space place, int row, int rows, int column, int width)
      : place(place), row(row), rows(rows) {
    const auto below = [](int count) { return (1u << min(max(count, 0), kCount)) - 1; };
    columns = below(width - column) & ~below(-column);
  }

  __device__ unsigned existing(int ahead = 0) const {
    unsigned mask = static_cast<unsigned>(row + ahead) < static_cast<unsigned>(rows) ? columns : 0;
    sm80::compute_now(mask);
    return mask;
  }

  __device__ void advance() { place.at += place.row_stride, ++row; }

  // One 16-bit element of this row, in shared memory. `mask` is `existing()`.
  __device__ __forceinline__ uint32_t element(unsigned mask, int column) const {
    uint32_t bits = 0;
    Space{place.at + column * 2}.template load<2>(mask & 1u << column, bits);
    return bits;
  }

  template <class T, int kChannels>
  __device__ __forceinline__ void read(Word<T, kChannels> (&words)[kCount]) {
    const unsigned mask = existing();
    Space column = place;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      words[i] = {};
      column.template load<kChannels * sizeof(T)>(mask & 1u << i, words[i].bits);
    }
    advance();
  }

  template <class T, int kChannels>
  __device__ __forceinline__ void write(const float (&values)[kCount][kChannels]) {
    const unsigned mask = existing();
    Space column = place;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      column.template store<kChannels * sizeof(T)>(mask & 1u << i,
                                                   Word<T, kChannels>::from(values[i]).bits);
    }
    advance();
  }

  template <class T, int kChannels>
  __device__ __forceinline__ void add_to(float (&values)[kCount][kChannels]) {
    Word<T, kChannels> words[kCount];
    read(words);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      float addends[kChannels];
      words[i].to(addends);
#pragma unroll
      for (int c = 0; c < kChannels; ++c) values[i][c] += addends[c];
    }
  }
};

}  // namespace hpc::conv::depthwise
