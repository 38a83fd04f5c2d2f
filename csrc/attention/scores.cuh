// Turns a warp's products of 16 queries with a run of keys into scores. They are held as the tensor
// cores leave them: value i of a lane is in `row_of(i)` and `column_of(i)`.
#pragma once

#include "attention/dropout.cuh"
#include "attention/mask.cuh"

namespace hpc::attention {

__device__ __forceinline__ int lane_row() { return threadIdx.x % kWarpSize / 4; }
__device__ __forceinline__ int lane_column() { return threadIdx.x % 4 * 2; }
// Besides the lane's own.
__host__ __device__ constexpr int half_of(int value) { return value / 2 % 2; }
__host__ __device__ constexpr int column_of(int value) { return value / 4 * 8 + value % 2; }

// Of a warp's first score.
struct ScorePlace {
  int head, row, key;
};

// Sets the scores outside the band, or past the last key, to -inf.
template <int kCount>
__device__ __forceinline__ void hide_outside_band(float (&scores)[kCount], const Band& band,
                                                  const Sequence& sequence, ScorePlace place) {
  Range seen[2];
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = place.row + lane_row() + 8 * half, key = place.key + lane_column();
    seen[half] = sequence.keys_seen(band, row, row);
    seen[half] = {seen[half].begin - key, seen[half].end - key};
  }
  if (__any_sync(kFullWarp, seen[0].end <= column_of(kCount - 1))) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (column_of(i) >= seen[half_of(i)].end) scores[i] = -INFINITY;
    }
  }
  if (__any_sync(kFullWarp, seen[1].begin > 0)) {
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
          score = sizeof(M) > 1 ? score + pair[j] : pair.words[sizeof(M) > 1 ? 0 : j] ? score : -INFINITY;
        }
      }
    }
  });
}

// Zeroes the dropped weights. The place is a multiple of 16 on both sides.
template <int kCount>
__device__ __forceinline__ void drop(float (&weights)[kCount], const Dropout& dropout, int batch,
                                     ScorePlace place) {
  const Philox philox = dropout.open();
#pragma unroll
  for (int first = 0; first < kCount; first += 8) {
    const auto square = dropout.square(philox, batch, place.head, place.row, place.key + 2 * first);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      if (!dropout.keeps(square.words[i / 2], i % 2)) weights[first + i] = 0.0f;
    }
  }
}

}  // namespace hpc::attention
