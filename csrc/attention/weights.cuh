// Backward's way from a warp's scores to their weights and slopes: see slopes.cuh.
#pragma once

#include "attention/scores.cuh"
#include "attention/slopes.cuh"

namespace hpc::attention {

// Leaves the kept weights in `scores`, and their slopes in `grads`. `weight(i)` is that of score i,
// and `delta(i)` that of its query. Each is called once for each score.
template <bool kGeneral, bool kTransposed, int kCount, class Weight, class Delta>
__device__ __forceinline__ void weigh_and_slope(float (&scores)[kCount], float (&grads)[kCount],
                                                const Scoring& scoring, const Dropout& dropout,
                                                int batch, ScorePlace place, Weight weight,
                                                Delta delta) {
  const Slopes<kGeneral> slopes(scoring);
  // Dropout comes with no cap.
  if (kGeneral && dropout.is_on()) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = weight(i);
    drop<kTransposed>(scores, dropout, batch, place, [](float kept) { return -kept; });
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      grads[i] = slopes.slope(scores[i], grads[i], delta(i));
      scores[i] = scores[i] < 0.0f ? 0.0f : scores[i];
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float cap = slopes.through_cap(scores[i]);
      scores[i] = weight(i);
      grads[i] = scores[i] * cap * (grads[i] - delta(i));
    }
  }
}

// The rest is for transposed scores in 16 bits, whose queries' statistics are in shared memory.

// For the two queries of value `i` and the next one.
__device__ __forceinline__ float2 pair_of(const float* statistics, int i) {
  return *reinterpret_cast<const float2*>(statistics + column_of(i) + lane_column());
}

template <int kCount>
__device__ __forceinline__ void subtract_peaks(float (&scores)[kCount], const float* peaks) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 pair = pair_of(peaks, i);
    scores[i] -= pair.x, scores[i + 1] -= pair.y;
  }
}

// Rounds pairs of weights, and of `factors`: the weights times the cap's derivative.
template <class T, bool kCapped, int kCount>
__device__ __forceinline__ void weigh_pairs(const float (&scores)[kCount], const Scoring& scoring,
                                            float gain, const float* offsets, uint32_t* weights,
                                            uint32_t* factors) {
  const Slopes<kCapped> slopes(scoring);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 offset = pair_of(offsets, i);
    const float2 pair{fast_exp2(fmaf(scores[i], gain, offset.x)),
                      fast_exp2(fmaf(scores[i + 1], gain, offset.y))};
    weights[i / 2] = pack_pair<T>(pair.x, pair.y);
    factors[i / 2] = kCapped ? pack_pair<T>(pair.x * slopes.through_cap(scores[i]),
                                            pair.y * slopes.through_cap(scores[i + 1]))
                             : weights[i / 2];
  }
}

// A dropped weight becomes zero, and its factor negative.
__device__ __forceinline__ void drop_pair(uint32_t& weights, uint32_t& factors, uint32_t kept) {
  weights &= kept, factors |= ~kept & 0x80008000u;
}

template <class T, bool kDrops, int kCount>
__device__ __forceinline__ void slope_pairs(const float (&grads)[kCount], const Scoring& scoring,
                                            const float* deltas, const uint32_t* factors,
                                            uint32_t* rounded) {
  const Slopes<kDrops> slopes(scoring);
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    const float2 delta = pair_of(deltas, i), pair = unpack_pair<T>(factors[i / 2]);
    rounded[i / 2] = pack_pair<T>(slopes.slope(pair.x, grads[i], delta.x),
                                  slopes.slope(pair.y, grads[i + 1], delta.y));
  }
}

}  // namespace hpc::attention
