// Brings a factor's tiles into shared memory, one step along K after another, with zeros beyond
// the range of K.
//
// cp.async moves only aligned packs. So a line that starts between two boundaries is copied from
// the one before, with a spare pack at its end, and is shifted into place once it has arrived. A
// thread's lines lie a multiple of eight apart, so they all have the same shift.
#pragma once

#include "device/unaligned.cuh"
#include "tile/sm80/layout.cuh"
#include "tile/sm80/shape.cuh"
#include "tile/sm80/task.h"

namespace hpc::sm80 {

template <class S, int kRows>
class Loader {
  using E = typename S::Element;
  static constexpr int kPack = kPackSize<E>, kPassBytes = S::kThreads * kPackBytes;
  static constexpr int kTileBytes = kRows * S::kDepth * sizeof(E);
  static constexpr int kLongestLine = std::max(kRows, S::kDepth) / kPack;

 public:
  // A pass gives each thread a pack.
  static constexpr int kPasses = kTileBytes / kPassBytes;
  static constexpr int kCopies = kPasses + S::kCut.any_alignment;
  static_assert(kPasses >= 1 && kLongestLine <= kWarpSize && 8 * kLongestLine <= S::kThreads);
  static_assert(!S::kCut.any_alignment || kPasses <= std::min(kRows, S::kDepth) / kPack);

  __device__ __forceinline__ Loader(const Factor& factor, int row, int first_k, int depth) {
    const bool k_major = factor.k_major;
    const TileLayout<E, kRows, S::kDepth> layout(k_major);
    const int line = threadIdx.x >> layout.line_shift();
    const int pack = threadIdx.x & (layout.line_packs() - 1);
    const int rows = min(factor.rows - row, kRows);
    const E* corner = static_cast<const E*>(factor.data) + (k_major ? first_k : row) +
                      (k_major ? row : first_k) * factor.stride;
    const E* start = corner + line * factor.stride;
    const auto address = [](const E* pointer) -> unsigned {
      return reinterpret_cast<uintptr_t>(pointer);
    };

    is_shifted_ =
        S::kCut.any_alignment &&
        (address(corner) / unsigned{sizeof(E)} | static_cast<unsigned>(factor.stride)) % kPack;
    skipped_ = S::kCut.any_alignment ? address(start) % kPackBytes / sizeof(E) : 0;
    source_ = start - skipped_ + pack * kPack;
    elements_left_ = (k_major ? depth : rows) + skipped_ - pack * kPack;
    lines_left_ = (k_major ? rows : depth) - line;
    target_ = layout.offset(line, pack);

    pass_lines_ = S::kThreads >> layout.line_shift();
    pass_stride_ = pass_lines_ * factor.stride;
    step_stride_ = k_major ? S::kDepth : S::kDepth * factor.stride;
    step_elements_ = k_major ? S::kDepth : 0;

    // The thread of a line's pack p also copies the spare pack of its line in pass p.
    has_spare_ = skipped_ && pack < kPasses;
    spare_lines_ = pack * pass_lines_;
    spare_elements_ = (layout.line_packs() - pack) * kPack;
    spare_source_ = pack * pass_stride_ + spare_elements_;
    spare_target_ = kTileBytes + (line + pack * pass_lines_) * kPackBytes;
    const bool is_last = pack == layout.line_packs() - 1;
    following_ = is_last ? kTileBytes + line * kPackBytes : layout.offset(line, pack + 1);
    following_pass_bytes_ = is_last ? pass_lines_ * kPackBytes : kPassBytes;
  }

  // The thread's copies for one step: its packs, then the spare one.
  struct Copies {
    const E* sources[kCopies];
    int bytes[kCopies];
    bool exist[kCopies];

    __device__ __forceinline__ void compute_now() {
#pragma unroll
      for (int i = 0; i < kCopies; ++i) {
        sm80::compute_now(sources[i]);
        sm80::compute_now(bytes[i]);
      }
    }
  };

  __device__ __forceinline__ Copies copies() const {
    Copies copies;
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      const bool is_spare = i == kPasses;
      const int elements = elements_left_ - (is_spare ? spare_elements_ : 0);
      const bool has_line = (is_spare ? spare_lines_ : i * pass_lines_) < lines_left_;
      copies.sources[i] = source_ + (is_spare ? spare_source_ : i * pass_stride_);
      copies.bytes[i] = has_line && elements > 0 ? min(elements, kPack) * sizeof(E) : 0;
      copies.exist[i] = has_line && elements > 0;
    }
    return copies;
  }

  __device__ __forceinline__ void advance() {
    source_ += step_stride_;
    elements_left_ -= step_elements_;
    lines_left_ -= S::kDepth - step_elements_;
  }

  // Starts the share `share` in `shares` of the copies. Only kExact stops within a pack, which a
  // step must do if K ends in it.
  template <bool kExact>
  __device__ __forceinline__ void start(const Copies& copies, uint32_t tile, bool wanted = true,
                                        int share = 0, int shares = 1) const {
#pragma unroll
    for (int i = 0; i < kCopies; ++i) {
      if (i * shares / kCopies != share) continue;
      const uint32_t target = tile + (i == kPasses ? spare_target_ : target_ + i * kPassBytes);
      const bool is_made = wanted && (i < kPasses || has_spare_);
      if constexpr (kExact) {
        copy_pack_start(target, copies.sources[i], copies.bytes[i], is_made);
      } else {
        copy_pack(target, copies.sources[i], copies.exist[i], is_made);
      }
    }
  }

  // The same for the whole block.
  __device__ __forceinline__ bool is_shifted() const { return is_shifted_; }

  // A line belongs to one warp. So `read_shifted` needs only the warp's copies to have arrived, and
  // `write_shifted` only the warp's reads to be done.
  struct Shifted {
    Pack<E> packs[kPasses];
  };

  __device__ __forceinline__ Shifted read_shifted(const char* tile) const {
    Shifted shifted;
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const auto own = load_words(tile + target_ + pass * kPassBytes);
      const auto following = load_words(tile + following_ + pass * following_pass_bytes_);
      shifted.packs[pass] = UnalignedPack<E, kPack>(own, following, skipped_ * sizeof(E)).get();
    }
    return shifted;
  }

  __device__ __forceinline__ void write_shifted(char* tile, const Shifted& shifted) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      *reinterpret_cast<uint4*>(tile + target_ + pass * kPassBytes) =
          bits_as<uint4>(shifted.packs[pass]);
    }
  }

 private:
  static __device__ __forceinline__ Fragment load_words(const char* address) {
    const uint4 words = *reinterpret_cast<const uint4*>(address);
    return {{words.x, words.y, words.z, words.w}};
  }

  const E* source_;                 // The thread's pack of the first pass...
  int elements_left_, lines_left_;  // ...and how far the factor reaches from there.
  int64_t pass_stride_, step_stride_, spare_source_;
  int pass_lines_, step_elements_, spare_lines_, spare_elements_, skipped_;
  uint32_t target_, spare_target_, following_, following_pass_bytes_;
  bool is_shifted_, has_spare_;
};

}  // namespace hpc::sm80
