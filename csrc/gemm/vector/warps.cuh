// The ways for a warp to multiply some rows of the large factor by a tile's tokens. Each has
//   rows(team), depth(team)      its share of the tile, and of K in one step;
//   add(k)                       for the step that starts there;
//   for_each_sum(put)            which calls put(row within the warp, token, sum).
// Tensor cores sum over K in any order, so each lane loads whatever is one run in memory.
#pragma once

#include "device/unaligned.cuh"
#include "gemm/thin/grid.cuh"
#include "gemm/thin/output.cuh"
#include "gemm/vector/vector.h"
#include "tile/sm80/instructions.cuh"

namespace hpc::thin {

__device__ __forceinline__ int over(int count, int power_of_two) {
  return count >> (__ffs(power_of_two) - 1);
}

// A warp's corner of both factors, and how far they reach from there (the rows maybe not at all).
template <class T>
struct Corner {
  const T *large, *thin;
  const Strides &large_strides, &thin_strides;
  int rows, tokens, k;
};

// With zeros past the first `count` elements.
template <int kSize, class T>
__device__ __forceinline__ Pack<T, kSize> gather(const T* first, int64_t stride, int count) {
  uint32_t bits[kSize] = {};
#pragma unroll
  for (int j = 0; j < kSize; ++j, first += stride) {
    if (j < count) bits[j] = *reinterpret_cast<const uint16_t*>(first);
  }
  Pack<T, kSize> pack;
#pragma unroll
  for (int j = 0; j < kSize; j += 2) pack.words[j / 2] = __byte_perm(bits[j], bits[j + 1], 0x5410);
  return pack;
}

// 16 bits, dense along K: a lane takes 16 neighbours from each of two rows.
template <class T, int kGroups>
class AlongDepth {
 public:
  static constexpr int kTokens = 8 * kGroups;
  static __host__ __device__ int rows(const Team&) { return 16; }
  static __host__ __device__ int depth(const Team&) { return 4 * kRun; }

  __device__ __forceinline__ AlongDepth(const Corner<T>& corner, const Team&, bool)
      : corner_(corner), line_(threadIdx.x % kWarpSize / 4), start_(threadIdx.x % 4 * kRun) {
    large_ = corner.large + line_ * corner.large_strides.row + start_;
    thin_ = corner.thin + line_ * corner.thin_strides.row + start_ * corner.thin_strides.column;
    settle(large_, thin_);
  }

  __device__ __forceinline__ void add(int k) {
    const int left = corner_.k - k - start_;
    const auto count = [&](int i, int lines) { return line_ + 8 * i < lines ? left : 0; };
    UnalignedPack<T, kRun> loaded[2];
    Pack<T, kRun> runs[2 + kGroups];
#pragma unroll
    for (int i = 0; i < 2; ++i) loaded[i].load_first(large(i, k), count(i, corner_.rows));
    if (corner_.thin_strides.column == 1) {
      UnalignedPack<T, kRun> tokens[kGroups];
#pragma unroll
      for (int i = 0; i < kGroups; ++i) tokens[i].load_first(thin(i, k), count(i, corner_.tokens));
#pragma unroll
      for (int i = 0; i < kGroups; ++i) runs[2 + i] = tokens[i].get();
    } else {
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        runs[2 + i] =
            gather<kRun>(thin(i, k), corner_.thin_strides.column, count(i, corner_.tokens));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) runs[i] = loaded[i].get();
    if (corner_.k - k < 4 * kRun) {
#pragma unroll
      for (int j = 0; j < kRun / 2; ++j) {
        const uint32_t mask = 2 * j + 1 < left ? ~0u : 2 * j < left ? 0xffffu : 0;
#pragma unroll
        for (auto& run : runs) run.words[j] &= mask;
      }
    }
#pragma unroll
    for (int j = 0; j < kRun / 2; j += 2) {
      const auto &upper = runs[0].words, &lower = runs[1].words;
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        sm80::multiply_add<T>(sums_[i], {upper[j], lower[j], upper[j + 1], lower[j + 1]},
                              runs[2 + i].words[j], runs[2 + i].words[j + 1]);
      }
    }
  }

  template <class Put>
  __device__ __forceinline__ void for_each_sum(Put put) const {
#pragma unroll
    for (int i = 0; i < 4 * kGroups; ++i) {
      put(line_ + i / 2 % 2 * 8, i / 4 * 8 + threadIdx.x % 4 * 2 + i % 2, sums_[i / 4][i % 4]);
    }
  }

 private:
  static constexpr int kRun = 16;

  __device__ __forceinline__ const T* large(int half, int k) const {
    return large_ + 8 * half * corner_.large_strides.row + k;
  }

  __device__ __forceinline__ const T* thin(int group, int k) const {
    const Strides& strides = corner_.thin_strides;
    return thin_ + 8 * group * strides.row + k * strides.column;
  }

  const Corner<T>& corner_;
  const int line_, start_;
  const T *large_, *thin_;
  float sums_[kGroups][4] = {};
};

// 16 bits, dense along the rows: a lane takes 8 neighbouring rows at each of four depths.
template <class T, int kGroups>
class AlongRows {
 public:
  static constexpr int kTokens = 8 * kGroups;
  static __host__ __device__ int rows(const Team&) { return 8 * kRun; }
  static __host__ __device__ int depth(const Team&) { return 4 * kDepths; }

  __device__ __forceinline__ AlongRows(const Corner<T>& corner, const Team&, bool)
      : corner_(corner), line_(threadIdx.x % kWarpSize / 4), start_(threadIdx.x % 4 * kDepths) {
    large_ = corner.large + kRun * line_ + start_ * corner.large_strides.column;
    thin_ = corner.thin + line_ * corner.thin_strides.row + start_ * corner.thin_strides.column;
    settle(large_, thin_);
  }

  __device__ __forceinline__ void add(int k) {
    const int left = corner_.k - k - start_;
    UnalignedPack<T, kRun> loaded[kDepths];
    Pack<T, kDepths> tokens[kGroups];
    Pack<T, kRun> runs[kDepths];
#pragma unroll
    for (int i = 0; i < kDepths; ++i) {
      loaded[i].load_first(large(k + i), i < left ? corner_.rows - kRun * line_ : 0);
    }
#pragma unroll
    for (int i = 0; i < kGroups; ++i) {
      const int count = line_ + 8 * i < corner_.tokens ? left : 0;
      tokens[i] = gather<kDepths>(thin(i, k), corner_.thin_strides.column, count);
    }
#pragma unroll
    for (int i = 0; i < kDepths; ++i) runs[i] = loaded[i].get();
#pragma unroll
    for (int j = 0; j < kRun / 2; ++j) {
      const auto pair = [&](int first, int halves) {
        return __byte_perm(runs[first].words[j], runs[first + 1].words[j], halves);
      };
      const sm80::Fragment large = {pair(0, 0x5410), pair(0, 0x7632), pair(2, 0x5410),
                                    pair(2, 0x7632)};
#pragma unroll
      for (int i = 0; i < kGroups; ++i) {
        sm80::multiply_add<T>(sums_[i][j], large, tokens[i].words[0], tokens[i].words[1]);
      }
    }
  }

  template <class Put>
  __device__ __forceinline__ void for_each_sum(Put put) const {
#pragma unroll
    for (int i = 0; i < 2 * kRun * kGroups; ++i) {
      const int group = i / (2 * kRun), row = i / 2 % kRun;
      put(kRun * line_ + row, 8 * group + threadIdx.x % 4 * 2 + i % 2,
          sums_[group][row / 2][i % 4]);
    }
  }

 private:
  static constexpr int kRun = 8, kDepths = 4;

  __device__ __forceinline__ const T* large(int k) const {
    return large_ + k * corner_.large_strides.column;
  }

  __device__ __forceinline__ const T* thin(int group, int k) const {
    const Strides& strides = corner_.thin_strides;
    return thin_ + 8 * group * strides.row + k * strides.column;
  }

  const Corner<T>& corner_;
  const int line_, start_;
  const T *large_, *thin_;
  float sums_[kGroups][kRun / 2][4] = {};
};

// fp32, with any strides: a lane takes four rows at each of four depths, element by element.
// Neighbouring lanes lie along the large factor's denser side. Offsets along K are 32-bit.
template <int kTileTokens>
class FullPrecision {
 public:
  static constexpr int kTokens = kTileTokens;
  static __host__ __device__ int rows(const Team& team) {
    return kRows * kWarpSize / team.depth_lanes;
  }
  static __host__ __device__ int depth(const Team& team) { return kDepths * team.depth_lanes; }

  __device__ __forceinline__ FullPrecision(const Corner<float>& corner, const Team& team,
                                           bool k_major)
      : corner_(corner),
        depth_lanes_(team.depth_lanes),
        row_lanes_(over(kWarpSize, depth_lanes_)),
        nearest_(k_major ? 1 : row_lanes_) {
    const int lane = threadIdx.x % kWarpSize, inner = k_major ? depth_lanes_ : row_lanes_;
    const int low = lane & (inner - 1), high = over(lane, inner);
    row_ = k_major ? high : low;
    start_ = k_major ? low : high;
    // The last row and the last token stand in for those past the edges.
#pragma unroll
    for (int i = 0; i < kRows + kTokens; ++i) {
      lines_[i] = i < kRows
                      ? corner.large +
                            min(row_ + i * row_lanes_, corner.rows - 1) * corner.large_strides.row
                      : corner.thin + min(i - kRows, corner.tokens - 1) * corner.thin_strides.row;
      settle(lines_[i]);
    }
  }

  __device__ __forceinline__ void add(int k) {
    float values[kDepths][kRows + kTokens] = {};
#pragma unroll
    for (int d = 0; d < kDepths; ++d) {
      const int depth = k + start_ + d * depth_lanes_;
      const int large = depth * static_cast<int>(corner_.large_strides.column);
      const int thin = depth * static_cast<int>(corner_.thin_strides.column);
#pragma unroll
      for (int i = 0; i < kRows + kTokens; ++i) {
        if (depth < corner_.k) values[d][i] = lines_[i][i < kRows ? large : thin];
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kTokens; ++i) {
      // Short chains round less.
      float chain = values[0][i % kRows] * values[0][kRows + i / kRows];
#pragma unroll
      for (int d = 1; d < kDepths; ++d) {
        chain = fmaf(values[d][i % kRows], values[d][kRows + i / kRows], chain);
      }
      sums_[i] += chain;
    }
  }

  template <class Put>
  __device__ __forceinline__ void for_each_sum(Put put) {
#pragma unroll 1
    for (int distance = nearest_; distance < nearest_ * depth_lanes_; distance *= 2) {
#pragma unroll
      for (float& sum : sums_) sum += __shfl_xor_sync(kFullWarp, sum, distance);
    }
    if (start_) return;
#pragma unroll
    for (int i = 0; i < kRows * kTokens; ++i)
      put(row_ + i % kRows * row_lanes_, i / kRows, sums_[i]);
  }

 private:
  static constexpr int kRows = 4, kDepths = 4;

  const Corner<float>& corner_;
  const int depth_lanes_, row_lanes_;
  const int nearest_;  // The distance between lanes that share their rows.
  int row_, start_;
  const float* lines_[kRows + kTokens];  // The rows, and then the tokens.
  float sums_[kRows * kTokens] = {};
};

}  // namespace hpc::thin
