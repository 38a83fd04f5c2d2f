// Brings a factor's tiles into shared memory, one step along K after another, with zeros beyond
// the range of K.
//
// cp.async moves only aligned packs. So a line that starts between two boundaries is copied from
// the one before, with a spare pack at its end, and is shifted into place once it has arrived. A
// thread's lines lie a multiple of 16 bytes apart, so they all have the same shift.
//
// The range's last step, which alone may be short, is taken first. Its costlier addresses are then
// worked out while the kernel before still runs, and the other steps need no count of what is left.
#pragma once

#include "device/unaligned.cuh"
#include "tile/sm80/layout.cuh"
#include "tile/sm80/shape.cuh"
#include "tile/sm80/task.h"

namespace hpc::sm80 {

template <class S, class Layout_>
class Loader {
 public:
  using Layout = Layout_;

 private:
  using E = typename S::Element;
  static constexpr bool kKMajor = Layout::kKMajor, kMayShift = S::kCut.any_alignment;
  static constexpr int kPack = kPackSize<E>, kLinePacks = Layout::kLinePacks;
  static constexpr int kTileBytes = Layout::kRows * S::kDepth * sizeof(E);
  // A pass gives each thread a pack.
  static constexpr int kPassBytes = S::kThreads * kPackBytes, kPassLines = S::kThreads / kLinePacks;
  static constexpr int kPasses = kTileBytes / kPassBytes, kCopies = kPasses + kMayShift;
  static_assert(kPasses >= 1 && kPassLines % Layout::kPeriod == 0);
  static_assert(!kMayShift ||
                (kPassLines % kPack == 0 && kPasses <= kLinePacks && kLinePacks <= kWarpSize));

 public:
  // The last step starts `last_k` into the range.
  __device__ __forceinline__ Loader(const Factor& factor, int row, int first_k, int depth,
                                    int last_k) {
    const int line = threadIdx.x / kLinePacks, pack = threadIdx.x % kLinePacks;
    const int rows = min(factor.rows - row, Layout::kRows);
    const int64_t stride = factor.stride;
    const E* corner = static_cast<const E*>(factor.data) + (kKMajor ? first_k : row) +
                      (kKMajor ? row : first_k) * stride;
    const E* start = corner + line * stride;
    is_shifted_ = kMayShift && (skipped_at(corner) | static_cast<int>(stride)) % kPack;
    skipped_ = kMayShift ? skipped_at(start) : 0;
    source_ = start + (pack * kPack - skipped_);
    stride_ = stride;
    target_ = Layout::offset(line, pack);

    // The thread of a line's pack p also copies the spare pack of its line in pass p.
    const int spare_lines = pack * kPassLines, spare_elements = (kLinePacks - pack) * kPack;
    has_spare_ = skipped_ && pack < kPasses;
    spare_source_ = source_ + spare_lines * stride + spare_elements;
    spare_target_ = kTileBytes + (line + spare_lines) * kPackBytes;
    const bool is_last = pack == kLinePacks - 1;
    following_ = is_last ? kTileBytes + line * kPackBytes : Layout::offset(line, pack + 1);
    following_pass_bytes_ = is_last ? kPassLines * kPackBytes : kPassBytes;

    // How far a step reaches from the thread's first pack.
    const auto lines = [&](int step_depth) { return (kKMajor ? rows : step_depth) - line; };
    const auto elements = [&](int step_depth) {
      return (kKMajor ? step_depth : rows) + skipped_ - pack * kPack;
    };
    lines_ = kKMajor || elements(S::kDepth) > 0 ? lines(S::kDepth) : 0;
    spare_exists_ = spare_lines < lines_ && elements(S::kDepth) > spare_elements;
    const int64_t last_offset = kKMajor ? last_k : last_k * stride;
    last_source_ = source_ + last_offset;
    last_spare_source_ = spare_source_ + last_offset;
    const int last_lines = lines(depth - last_k), last_elements = elements(depth - last_k);
    last_lines_ = last_lines;
    last_bytes_ = bytes_of(last_elements);
    last_spare_bytes_ = spare_lines < last_lines ? bytes_of(last_elements - spare_elements) : 0;
    compute_now(last_source_);
    compute_now(last_bytes_);
    if constexpr (kMayShift) {
      compute_now(last_spare_source_);
      compute_now(last_spare_bytes_);
    }
  }

  // Each starts a step's copies.
  __device__ __forceinline__ void load_first(uint32_t tile, bool wanted) const {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      copy_pack_start(tile + target_ + pass * kPassBytes,
                      last_source_ + pass * kPassLines * stride_,
                      pass * kPassLines < last_lines_ ? last_bytes_ : 0, wanted);
    }
    if constexpr (kMayShift) {
      copy_pack_start(tile + spare_target_, last_spare_source_, last_spare_bytes_,
                      wanted && has_spare_);
    }
  }

  // Or the share `share` in `shares` of them.
  __device__ __forceinline__ void load_next(uint32_t tile, bool wanted = true, int share = 0,
                                            int shares = 1) {
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      if (pass * shares / kPasses != share) continue;
      copy_pack(tile + target_ + pass * kPassBytes, source_ + pass * kPassLines * stride_,
                (kKMajor ? pass * kPassLines : 0) < lines_, wanted);
    }
    if (share < shares - 1) return;
    if constexpr (kMayShift) {
      copy_pack(tile + spare_target_, spare_source_, spare_exists_, wanted && has_spare_);
    }
    const int64_t step = kKMajor ? S::kDepth : S::kDepth * stride_;
    source_ += step;
    spare_source_ += step;
  }

  // The same for the whole block.
  __device__ __forceinline__ bool is_shifted() const { return is_shifted_; }

  // A line belongs to one warp. So reading it needs only the warp's copies to have arrived, and
  // writing it only the warp's reads to be done.
  template <int kCount = kPasses>
  struct Shifted {
    Pack<E> packs[kCount];
  };

  template <int kCount = kPasses>
  __device__ __forceinline__ Shifted<kCount> read_shifted(const char* tile, int first = 0) const {
    Shifted<kCount> shifted;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const auto own = load_words(tile + target_ + (first + i) * kPassBytes);
      const auto following = load_words(tile + following_ + (first + i) * following_pass_bytes_);
      shifted.packs[i] = UnalignedPack<E, kPack>(own, following, skipped_ * sizeof(E)).get();
    }
    return shifted;
  }

  template <int kCount>
  __device__ __forceinline__ void write_shifted(char* tile, const Shifted<kCount>& shifted,
                                                int first = 0) const {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      *reinterpret_cast<uint4*>(tile + target_ + (first + i) * kPassBytes) =
          bits_as<uint4>(shifted.packs[i]);
    }
  }

  // Both, for a whole warp. A large tile has registers for only a few passes at once.
  __device__ __forceinline__ void shift(char* tile) const {
    constexpr int kAtOnce = S::kIsLarge ? std::min(kPasses, 2) : kPasses;
    __syncwarp();
#pragma unroll
    for (int first = 0; first < kPasses; first += kAtOnce) {
      const auto shifted = read_shifted<kAtOnce>(tile, first);
      __syncwarp();
      write_shifted(tile, shifted, first);
    }
  }

 private:
  static __device__ __forceinline__ Fragment load_words(const char* address) {
    const uint4 words = *reinterpret_cast<const uint4*>(address);
    return {{words.x, words.y, words.z, words.w}};
  }

  static __device__ __forceinline__ int skipped_at(const E* address) {
    return static_cast<unsigned>(reinterpret_cast<uintptr_t>(address)) % kPackBytes / sizeof(E);
  }

  static __device__ __forceinline__ int bytes_of(int elements) {
    return max(min(elements, kPack), 0) * sizeof(E);
  }

  const E *source_, *spare_source_;  // In the next whole step.
  const E *last_source_, *last_spare_source_;
  int64_t stride_;
  int skipped_, lines_, last_lines_, last_bytes_, last_spare_bytes_;
  uint32_t target_, spare_target_, following_, following_pass_bytes_;
  bool is_shifted_, has_spare_, spare_exists_;
};

}  // namespace hpc::sm80
