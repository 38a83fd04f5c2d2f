// A warp's share of a tile: its fragments, read from a stage in either major order, and its sums.
#pragma once

#include "tile/fp32_split.cuh"
#include "tile/sm80/layout.cuh"
#include "tile/sm80/shape.cuh"

namespace hpc::sm80 {

// A fragment is four 8-row matrices: the upper and lower rows, and the near and far half of the
// slice. The left factor's come rows first; the right factor's come halves first.
template <class S, class Layout, bool kIsRight>
class FragmentReader {
  using E = typename S::Element;
  static constexpr bool kKMajor = Layout::kKMajor;
  static constexpr int kHalfDepth = kPackSize<E>;

 public:
  __device__ __forceinline__ FragmentReader(unsigned first_row, unsigned first_slice) {
    const unsigned lane = threadIdx.x % kWarpSize;
    const unsigned lower = (kIsRight ? lane / 16 : lane / 8) % 2;
    const unsigned far = (kIsRight ? lane / 8 : lane / 16) % 2;
    const unsigned row = first_row + 8 * lower, half = 2 * first_slice + far;
    if constexpr (kKMajor) {
      offset_ = Layout::offset(row + lane % 8, half);
    } else if constexpr (sizeof(E) == 2) {
      offset_ = Layout::offset(half * kHalfDepth + lane % 8, row / 8);
    } else {
      offset_ = Layout::offset(2 * first_slice * kHalfDepth + lane % 4, first_row / 4 + lane / 16) +
                lane / 4 % 4 * sizeof(E);
    }
  }

  template <int kSlices, int kCount>
  __device__ __forceinline__ void read(const char* tile, int first_slice,
                                       Fragment (&fragments)[kSlices][kCount]) const {
#pragma unroll
    for (int i = 0; i < kSlices * kCount; ++i) {
      const int row = i % kCount * kFragmentRows, k = (first_slice + i / kCount) * 2 * kHalfDepth;
      Fragment& fragment = fragments[i / kCount][i % kCount];
      if constexpr (kKMajor || sizeof(E) == 2) {
        fragment = load_matrices<!kKMajor>(shared_address(tile) + moved(row, k));
      } else {
        // ldmatrix transposes only 16-bit values.
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const int lower = kIsRight ? j / 2 : j % 2, far = kIsRight ? j % 2 : j / 2;
          const uint32_t offset = moved(row + 8 * lower, k + far * kHalfDepth);
          fragment.words[j] = *reinterpret_cast<const uint32_t*>(tile + offset);
        }
      }
    }
  }

 private:
  // A move has bits of its own in the offset, so XOR adds it before the permutation. That reaches
  // only 128 bytes, and whatever lies beyond becomes a constant of the instruction.
  __device__ __forceinline__ uint32_t moved(int rows, int depth) const {
    const uint32_t along = (kKMajor ? depth : rows) * sizeof(E);
    return (offset_ ^ along % 128) + along / 128 * 128 +
           (kKMajor ? rows : depth) * Layout::kLineBytes;
  }

  uint32_t offset_;
};

template <class S>
class WarpProduct {
  using T = typename S::Type;
  static constexpr int kDown = S::kWarpRows / kFragmentRows;
  static constexpr int kAcross = S::kWarpColumns / kFragmentRows;

 public:
  static constexpr bool kIsSplit = std::is_same_v<T, float>;
  // Two slices of fp32 make one of bf16.
  static constexpr int kSlices = kIsSplit ? 2 : 1;
  // A round reads and multiplies kSlices of a stage.
  static constexpr int kRounds =
      S::kDepth * sizeof(Stored<T>) / (kSliceBytes * kSlices * S::kCut.warps_k);
  static_assert(kRounds >= 1);

  struct Operands {
    Fragment a[kSlices][kDown], b[kSlices][kAcross];
  };

  template <class LayoutA, class LayoutB>
  struct Reader {
    FragmentReader<S, LayoutA, false> a{S::warp_row(), S::warp_part() * kRounds * kSlices};
    FragmentReader<S, LayoutB, true> b{S::warp_column(), S::warp_part() * kRounds * kSlices};

    __device__ __forceinline__ Operands read(const char* stage, int round) const {
      Operands operands;
      a.read(stage, round * kSlices, operands.a);
      b.read(stage + S::kABytes, round * kSlices, operands.b);
      return operands;
    }
  };

  __device__ __forceinline__ void add(Operands operands) {
    if constexpr (kIsSplit) {
      add_in_parts(operands);
    } else {
      if constexpr (std::is_same_v<T, tf32>) {
        round_all(operands.a[0]);
        round_all(operands.b[0]);
      }
#pragma unroll
      for (int i = 0; i < kDown * 2 * kAcross; ++i) {
        // Back and forth, so that each instruction shares an operand with the one before.
        const int across = i / kDown, down = across % 2 ? kDown - 1 - i % kDown : i % kDown;
        const uint32_t* b = operands.b[0][across / 2].words + across % 2 * 2;
        multiply_add<T>(sums_[down][across], operands.a[0][down], b[0], b[1]);
      }
    }
  }

  // Calls use(rows, columns, sum) for each of the lane's sums, with its distance from the first.
  template <class Use>
  __device__ __forceinline__ void for_each_sum(Use use) const {
#pragma unroll
    for (int i = 0; i < kDown * 2 * kAcross * 4; ++i) {
      const int down = i / (8 * kAcross), across = i / 4 % (2 * kAcross), j = i % 4;
      const float sum = sums_[down][across][j];
      use(down * kFragmentRows + j / 2 * 8, across * 8 + j % 2, kIsSplit ? unscaled(sum) : sum);
    }
  }

 private:
  struct Parts {
    Fragment parts[kSplitParts];
  };

  template <int kCount>
  static __device__ __forceinline__ void round_all(Fragment (&fragments)[kCount]) {
#pragma unroll
    for (int i = 0; i < 4 * kCount; ++i) {
      fragments[i / 4].words[i % 4] = rounded_to_tf32(fragments[i / 4].words[i % 4]);
    }
  }

  // Interleaving the slices reorders K, which is harmless since both factors get the same order.
  static __device__ __forceinline__ Parts split(const Fragment& first, const Fragment& second) {
    Parts result;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const SplitPair pair =
          split_pair(__uint_as_float(first.words[i]), __uint_as_float(second.words[i]));
#pragma unroll
      for (int part = 0; part < kSplitParts; ++part) result.parts[part].words[i] = pair.parts[part];
    }
    return result;
  }

  __device__ __forceinline__ void add_in_parts(const Operands& operands) {
    Parts b[kAcross];
#pragma unroll
    for (int i = 0; i < kAcross; ++i) b[i] = split(operands.b[0][i], operands.b[1][i]);
#pragma unroll
    for (int down = 0; down < kDown; ++down) {
      const Parts a = split(operands.a[0][down], operands.a[1][down]);
      float fresh[2 * kAcross][4] = {};
#pragma unroll
      for (int i = 0; i < kSplitTerms * 2 * kAcross; ++i) {
        const SplitTerm term = split_term(i / (2 * kAcross));
        const int across = i % (2 * kAcross);
        const uint32_t* words = b[across / 2].parts[term.b].words + across % 2 * 2;
        multiply_add<bf16>(fresh[across], a.parts[term.a], words[0], words[1]);
      }
#pragma unroll
      for (int i = 0; i < 2 * kAcross * 4; ++i) sums_[down][i / 4][i % 4] += fresh[i / 4][i % 4];
    }
  }

  float sums_[kDown][2 * kAcross][4] = {};
};

}  // namespace hpc::sm80
