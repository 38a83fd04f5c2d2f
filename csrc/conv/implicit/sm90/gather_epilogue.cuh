// Stores a warpgroup's sums, which are 64 channels by some pixels. They pass through shared memory
// in pieces, as a line for each pixel, and leave as packs of channels.
#pragma once

#include <cutlass/arch/barrier.h>

#include "conv/implicit/sm90/arithmetic.cuh"
#include "tile/output.cuh"

namespace hpc::sm90::conv {

constexpr int kMaxTeamPixels = 256;

struct TeamScratch {
  cute::uint128_t piece[kSquareBytes / sizeof(cute::uint128_t)];
  int64_t offsets[kMaxTeamPixels];  // Of each pixel in the output, or -1.
};

template <class T, int kPixels>
class GatherEpilogue {
  static constexpr int kPack = kPackSize<T>, kLinePacks = kSquareSide / kPack;
  static constexpr int kPiecePixels = kSquareBytes / (kSquareSide * sizeof(T));
  static constexpr int kPieces = ceil_div(kPixels, kPiecePixels);
  static constexpr int kOwnPacks = kPiecePixels * kLinePacks / kTeamThreads;
  using Sums = float[kPixels / 2];
  using Packs = Pack<T>[kOwnPacks];

 public:
  __device__ GatherEpilogue(const GatherOutputs& outputs, const int64_t& channel_stride,
                            TeamScratch& scratch, int team)
      : outputs_(outputs),
        channel_stride_(channel_stride),

        scratch_(scratch),
        team_(team) {}

  // Before the sum, which hides the loads. `channels` are left in the group from the first.
  template <class Offset>
  __device__ __forceinline__ void aim_at(int first_channel, int channels, Offset offset_of) {
    channels_ = channels;
    reread_thread();
    meet();
#pragma unroll
    for (int first = 0; first < kPieces * kPiecePixels; first += kTeamThreads) {
      const int pixel = first + thread();
      int64_t offset = offset_of(pixel);
      offset = offset < 0 || pixel >= kPixels ? -1 : offset + first_channel * channel_stride_;
      scratch_.offsets[pixel] = offset;
      if (outputs_.residual && offset >= 0 && channels > 0) {
        asm volatile("prefetch.global.L2 [%0];" ::"l"(residual() + offset));
      }
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int channel = own_channel() + 8 * half;
      const T* bias = static_cast<const T*>(outputs_.bias);
      biases_[half] = bias && channel < channels ? bias[first_channel + channel] : T{};
    }
  }

  __device__ __forceinline__ void store(Sums& sums) {
    reread_thread();
    if (outputs_.bias) {
#pragma unroll
      for (int i = 0; i < kPixels / 2; ++i) sums[i] += static_cast<float>(biases_[i / 2 % 2]);
    }
    bool is_plain = outputs_.is_packed && !outputs_.residual;
    // ReLU commutes with rounding, and is cheap enough to unroll.
    if (is_plain && outputs_.activation == Activation::kRelu && !outputs_.kept) {
#pragma unroll
      for (float& sum : sums) sum = hpc::activate<Activation::kRelu, T>(sum);
    } else {
      is_plain &= outputs_.activation == Activation::kNone;
    }
#pragma unroll 1
    for (int piece = 0; piece < kPieces; ++piece) {
      if (piece) meet();
      [&]<int... kPiece>(std::integer_sequence<int, kPiece...>) {
        ((piece == kPiece && (stage<kPiece>(sums), true)) || ...);
      }(std::make_integer_sequence<int, kPieces>());
      meet();
      is_plain ? store_plain(piece) : store_any(piece);
    }
  }

 private:
  __device__ __forceinline__ unsigned thread() const { return thread_ % kTeamThreads; }
  __device__ __forceinline__ unsigned lane() const { return thread_ % kWarpSize; }
  __device__ __forceinline__ int own_channel() const {
    return thread() / kWarpSize * 16 + lane() / 4;
  }

  // Keeps the compiler from holding all that follows from the thread in registers during the sum.
  __device__ __forceinline__ void reread_thread() {
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
  }

  __device__ __forceinline__ const T* residual() const {
    return static_cast<const T*>(outputs_.residual);
  }

  __device__ __forceinline__ void meet() const {
    asm volatile("bar.sync %0, %1;" ::"r"(1 + team_), "n"(kTeamThreads) : "memory");
  }

  // Swizzled, so that eight pixels' packs do not meet in a bank.
  __device__ __forceinline__ T* staged(unsigned pixel, unsigned pack) const {
    return reinterpret_cast<T*>(&scratch_.piece[pixel * kLinePacks + (pack ^ pixel % 8)]);
  }

  // Each instruction names its piece, or the compiler would merge them and index the registers.
  template <int kPiece>
  __device__ __forceinline__ void stage(const Sums& sums) const {
    constexpr int kFirst = kPiece * kPiecePixels;
#pragma unroll
    for (int pixel = 0; pixel < min(kPiecePixels, kPixels - kFirst); pixel += 16) {
      const float* values = &sums[(kFirst + pixel) / 2];
      if constexpr (sizeof(T) == 2) {
        const T* row =
            staged(lane() / 16 * 8 + lane() % 8, thread() / kWarpSize * 2 + lane() / 8 % 2);
        asm volatile(
            "stmatrix.sync.aligned.x4.trans.m8n8.shared.b16 [%0], {%1, %2, %3, %4}; // %5" ::"r"(
                cute::cast_smem_ptr_to_uint(row + pixel * kSquareSide)),
            "r"(pack_pair<T>(values[0], values[1])), "r"(pack_pair<T>(values[2], values[3])),
            "r"(pack_pair<T>(values[4], values[5])), "r"(pack_pair<T>(values[6], values[7])),
            "n"(kPiece)
            : "memory");
      } else {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
          const int channel = own_channel() + i / 2 % 2 * 8;
          const T* place = staged(lane() % 4 * 2 + i % 2, channel / kPack) + channel % kPack;
          asm volatile("st.shared.f32 [%0], %1; // %2" ::"r"(
                           cute::cast_smem_ptr_to_uint(place + (pixel + i / 4 * 8) * kSquareSide)),
                       "f"(values[i]), "n"(kPiece)
                       : "memory");
        }
      }
    }
  }

  static __device__ __forceinline__ void store_pack_if(bool condition, T* target,
                                                       const Pack<T>& pack) {
    store_if(condition, reinterpret_cast<uint32_t*>(target), bits_as<Pack<uint32_t>>(pack));
  }

  __device__ __forceinline__ void store_plain(int piece) const {
    const int pack = thread() % kLinePacks;
    Packs packs;
    int64_t offsets[kOwnPacks];
#pragma unroll
    for (int i = 0; i < kOwnPacks; ++i) {
      const int pixel = thread() / kLinePacks + i * (kTeamThreads / kLinePacks);
      offsets[i] = scratch_.offsets[piece * kPiecePixels + pixel];
      packs[i] = Pack<T>::load(staged(pixel, pack));
    }
#pragma unroll
    for (int i = 0; i < kOwnPacks; ++i) {
      store_pack_if(offsets[i] >= 0 & pack * kPack < channels_,
                    static_cast<T*>(outputs_.out) + pack * kPack + offsets[i], packs[i]);
    }
  }

  // Where channels are not packs, lanes go along whichever is dense: the pixels, or else the
  // channels, of which a thread then takes every few.
  __device__ __forceinline__ void store_any(int piece) const {
    const bool is_ragged = !outputs_.is_packed && channel_stride_ == 1;
    const bool along_channels = outputs_.is_packed || is_ragged;
    const int64_t stride = is_ragged ? kLinePacks : channel_stride_;
    Packs packs;
    int64_t offsets[kOwnPacks];
    int counts[kOwnPacks];
#pragma unroll
    for (int i = 0; i < kOwnPacks; ++i) {
      const unsigned index = thread() + i * kTeamThreads;
      const int pixel = along_channels ? index / kLinePacks : index % kPiecePixels;
      const int pack = along_channels ? index % kLinePacks : index / kPiecePixels;
      const int channel = is_ragged ? pack : pack * kPack, left = channels_ - channel;
      const int64_t offset = scratch_.offsets[piece * kPiecePixels + pixel];
      counts[i] = offset < 0 ? 0 : is_ragged ? ceil_div(left, kLinePacks) : left;
      offsets[i] = offset + channel * channel_stride_;
      if (is_ragged) {
        packs[i] = Pack<T>::from([&](int j) {
          const unsigned own = channel + j * kLinePacks;
          return static_cast<float>(staged(pixel, own / kPack)[own % kPack]);
        });
      } else {
        packs[i] = Pack<T>::load(staged(pixel, pack));
      }
    }
    if (outputs_.residual) add_residual(packs, offsets, stride, counts);
#pragma unroll 1
    for (int is_out = !outputs_.kept; is_out < 2; ++is_out) {
      if (is_out && outputs_.activation != Activation::kNone) activate(packs);
      T* target = static_cast<T*>(is_out ? outputs_.out : outputs_.kept);
      if (outputs_.is_packed) {
#pragma unroll
        for (int i = 0; i < kOwnPacks; ++i)
          store_pack_if(counts[i] > 0, target + offsets[i], packs[i]);
      } else {
#pragma unroll
        for (int i = 0; i < kOwnPacks; ++i)
          scatter(packs[i], target + offsets[i], stride, counts[i]);
      }
    }
  }

  __device__ __forceinline__ void scatter(const Pack<T>& pack, T* target, int64_t stride,
                                          int count) const {
#pragma unroll
    for (int j = 0; j < kPack; ++j, target += stride) {
      if constexpr (sizeof(T) == 2) {
        store_if(j < count, target, static_cast<uint16_t>(pack.words[j / 2] >> j % 2 * 16));
      } else if (j < count) {
        *target = pack.words[j];
      }
    }
  }

  __device__ __forceinline__ void add_residual(Packs& packs, const int64_t (&offsets)[kOwnPacks],
                                               int64_t stride,
                                               const int (&counts)[kOwnPacks]) const {
    Packs terms = {};
    if (outputs_.is_packed) {
#pragma unroll
      for (int i = 0; i < kOwnPacks; ++i) {
        if (counts[i] > 0) terms[i] = Pack<T>::load(residual() + offsets[i]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < kOwnPacks; ++i) {
        terms[i] = Pack<T>::from([&](int j) {
          return static_cast<float>(j < counts[i] ? residual()[offsets[i] + j * stride] : T{});
        });
      }
    }
#pragma unroll
    for (int i = 0; i < kOwnPacks; ++i) packs[i] = packs[i] + terms[i];
  }

  // The packs rotate through one copy of the code.
  __device__ __forceinline__ void activate(Packs& packs) const {
    with_activation(outputs_.activation, [&]<Activation kKind>() {
#pragma unroll 1
      for (int turn = 0; turn < kOwnPacks; ++turn) {
        const Pack<T> done = activated<kKind>(packs[0]);
#pragma unroll
        for (int i = 1; i < kOwnPacks; ++i) packs[i - 1] = packs[i];
        packs[kOwnPacks - 1] = done;
      }
    });
  }

  const GatherOutputs& outputs_;
  const int64_t& channel_stride_;
  TeamScratch& scratch_;
  const int team_;
  unsigned thread_;
  int channels_;
  T biases_[2];
};

}  // namespace hpc::sm90::conv
