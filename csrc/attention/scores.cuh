// Turns a warp's products of 16 queries with a run of keys into scores. They are held as the tensor
// cores leave them: value i of a lane is in `half_of(i)` and `column_of(i)`. Transposed, a
// warp has 16 keys as its rows, and queries as its columns.
#pragma once

#include "attention/dropout.cuh"
#include "attention/mask.cuh"

namespace hpc::attention {

__device__ __forceinline__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_column() { return threadIdx.x % 4 * 2; }
// Besides the lane's own.
__host__ __device__ constexpr int half_of(int value) { return value / 2 % 2; }
__host__ __device__ constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }

template <class Join>
__device__ __forceinline__ float join_in_row(float value, Join join) {
  value = join(value, __shfl_xor_sync(kFullWarp, value, 1));
  return join(value, __shfl_xor_sync(kFullWarp, value, 2));
}

// Of a warp's first score.
struct ScorePlace {
  int head, row, key;
};

// Sets the scores outside the band, or past the last key, to -inf.
template <bool kTransposed = false, int kCount>
__device__ __forceinline__ void hide_outside_band(float (&scores)[kCount], const Band& band,
                                                  const Sequence& sequence, ScorePlace place) {
  Range seen[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int own = (kTransposed ? place.key : place.row) + lane_row() + 8 * half;
    const int first = (kTransposed ? place.row : place.key) + lane_column();
    seen[half] = !kTransposed          ? sequence.keys_seen(band, own, own)
                 : own < sequence.keys ? sequence.queries_seeing(band, own, own)
                                       : Range{};
    seen[half] = {seen[half].begin - first, seen[half].end - first};
  }
  if (__any_sync(kFullWarp, min(seen[0].end, seen[1].end) <= column_of(kCount - 1))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column_of(i) >= seen[half_of(i)].end) scores[i] = -INFINITY;
    }
  }
  if (__any_sync(kFullWarp, max(seen[0].begin, seen[1].begin) > 0)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column_of(i) < seen[half_of(i)].begin) scores[i] = -INFINITY;
    }
  }
}

// The fast form is good to 2^-11, as 16-bit scores are.
template <class T>
__device__ __forceinline__ float score_tanh(float x) {
  if constexpr (sizeof(T) == 4) return tanhf(x);
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

template <class T, int kCount>
__device__ __forceinline__ void scale_and_cap(float (&scores)[kCount], const Scoring& scoring) {
  if (scoring.softcap == 0.0f) {
#pragma unroll
    for (float& score : scores) score *= scoring.scale;
  } else {
    const float inner = __fdividef(scoring.scale, scoring.softcap);
#pragma unroll
    for (float& score : scores) score = scoring.softcap * score_tanh<T>(score * inner);
  }
}

// Scores past the last key are left in any state. The first key is even.
template <class T, int kCount>
__device__ __forceinline__ void add_mask(float (&scores)[kCount], const Mask& mask,
                                         const Sequence& sequence, ScorePlace place) {
  const int key = place.key + lane_column(), keys_left = sequence.keys - key;
  with_mask_type<T>(mask, [&]<class M>() {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = min(place.row + lane_row() + 8 * half, sequence.queries - 1);
      const M* line = mask.values.row<M>(sequence.batch, place.head, row) + key;
#pragma unroll
      for (int i = 2 * half; i < kCount; i += 4) {
        Pack<M, 2> pair{};
        if (column_of(i) < keys_left) pair = Pack<M, 2>::load(line + column_of(i));
#pragma unroll
        for (int j = 0; j < 2; ++j) {
          float& score = scores[i + j];
          score = sizeof(M) > 1                       ? score + pair[j]
                  : pair.words[sizeof(M) > 1 ? 0 : j] ? score
                                                      : -INFINITY;
        }
      }
    }
  });
}

template <class T, int kCount>
__device__ __forceinline__ void add_transposed_mask(float (&scores)[kCount], const Mask& mask,
                                                    const Sequence& sequence, ScorePlace place) {
  const int row = place.row + lane_column(), key = place.key + lane_row();
  with_mask_type<T>(mask, [&]<class M>() {
    const M* line = mask.values.row<M>(sequence.batch, place.head, row) + key;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool exists =
          column_of(i) < sequence.queries - row && 8 * half_of(i) < sequence.keys - key;
      const float value =
          exists ? float(line[column_of(i) * mask.values.row_stride + 8 * half_of(i)]) : 0.0f;
      scores[i] = sizeof(M) > 1 ? scores[i] + value : value != 0.0f ? scores[i] : -INFINITY;
    }
  });
}

template <int kCount>
__device__ __forceinline__ void add_to_mask_gradient(const float (&slopes)[kCount],
                                                     const Planes& sums, const Sequence& sequence,
                                                     ScorePlace place) {
  const int row = place.row + lane_row(), key = place.key + lane_column();
  float* line = sums.row<float>(sequence.batch, place.head, row) + key;
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    if (8 * half_of(i) >= sequence.queries - row || column_of(i) >= sequence.keys - key) continue;
    float* pair = line + 8 * half_of(i) * sums.row_stride + column_of(i);
#if __CUDA_ARCH__ >= 900
    atomicAdd(reinterpret_cast<float2*>(pair), {slopes[i], slopes[i + 1]});
#else
    atomicAdd(pair, slopes[i]), atomicAdd(pair + 1, slopes[i + 1]);
#endif
  }
}

// Calls `visit(i, kept)` for values 2i and 2i + 1, with all ones in the half of each that dropout
// keeps. The place is a multiple of 16 on both sides.
template <bool kTransposed, int kPairs, class Visit>
__device__ __forceinline__ void draw_pairs(const Dropout& dropout, int batch, ScorePlace place,
                                           Visit visit) {
  const Philox philox = dropout.open();
  uint64_t counter = dropout.counter(batch, place.head, place.row, place.key);
#pragma unroll
  for (int first = 0; first < kPairs; first += 4, counter += dropout.stride<kTransposed>()) {
    const auto square = dropout.square<kTransposed>(philox, counter);
#pragma unroll
    for (int i = 0; i < 4; ++i) visit(first + i, square.words[i]);
  }
}

// For weights that are rounded in pairs, which a bitwise AND then drops.
template <bool kTransposed, int kPairs>
__device__ __forceinline__ void draw_kept(uint32_t (&kept)[kPairs], const Dropout& dropout,
                                          int batch, ScorePlace place) {
  draw_pairs<kTransposed, kPairs>(dropout, batch, place,
                                  [&](int i, uint32_t halves) { kept[i] = halves; });
}

// Replaces each dropped weight by `dropped(weight)`.
template <bool kTransposed, int kCount, class Dropped>
__device__ __forceinline__ void drop(float (&weights)[kCount], const Dropout& dropout, int batch,
                                     ScorePlace place, Dropped dropped) {
  draw_pairs<kTransposed, kCount / 2>(dropout, batch, place, [&](int i, uint32_t kept) {
    if (!(kept & 1)) weights[2 * i] = dropped(weights[2 * i]);
    if (!(kept >> 31)) weights[2 * i + 1] = dropped(weights[2 * i + 1]);
  });
}

}  // namespace hpc::attention
