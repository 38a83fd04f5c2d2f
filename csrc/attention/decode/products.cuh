// A warp's two products for one step, out of shared memory. Results are held as scores.cuh
// describes.
#pragma once

#include "attention/decode/cache.cuh"
#include "attention/scores.cuh"

namespace hpc::attention::decode {

constexpr int kStepScores = kTileRows * kStepKeys / kWarpSize;

template <class T, int kDepth>
struct Products {
  static constexpr int kPitch = Staged<T, kDepth>::kPitch;
  using Sums = float[4];

  static __device__ __forceinline__ void score(float (&scores)[kStepScores], const char* queries,
                                               const char* keys, int) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t q_line = sm80::shared_address(queries) + lane % 16 * kPitch + lane / 16 * 16;
    const uint32_t k_line =
        sm80::shared_address(keys) + (lane % 8 + lane / 16 * 8) * kPitch + lane / 8 % 2 * 16;
    const auto query = [&](int i) { return sm80::load_matrices<false>(q_line + 32 * i); };
    score_lines(scores, query, k_line, kDepth);
  }

  // `depth` is a multiple of 16, and at least half of kDepth.
  template <class Query>
  static __device__ __forceinline__ void score_lines(float (&scores)[kStepScores], Query query,
                                                     uint32_t k_line, int depth) {
    // Two chains of sums halve the latency.
    Sums chains[2][2] = {};
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) {
      const auto q = query(i);
      const auto k = sm80::load_matrices<false>(k_line + 32 * i);
      if (i < kDepth / 32 || 16 * i < depth) {
        sm80::multiply_add<T>(chains[i % 2][0], q, k.words[0], k.words[1]);
        sm80::multiply_add<T>(chains[i % 2][1], q, k.words[2], k.words[3]);
      }
    }
#pragma unroll
    for (int i = 0; i < kStepScores; ++i) {
      scores[i] = chains[0][i / 4][i % 4] + chains[1][i / 4][i % 4];
    }
  }

  static __device__ __forceinline__ void add_values(float (&sums)[kDepth / 2],
                                                    const float (&weights)[kStepScores],
                                                    const char* values, int) {
    const int lane = threadIdx.x % kWarpSize;
    const uint32_t line = sm80::shared_address(values) + lane % 16 * kPitch + lane / 16 * 16;
    add_lines(sums, weights, line, {~0u, ~0u});
  }

  // `kept` masks the values of the lane's first two keys, and of its last two.
  static __device__ __forceinline__ void add_lines(float (&sums)[kDepth / 2],
                                                   const float (&weights)[kStepScores],
                                                   uint32_t line, const uint32_t (&kept)[2]) {
    sm80::Fragment rounded;
#pragma unroll
    for (int i = 0; i < 4; ++i) rounded.words[i] = pack_pair<T>(weights[2 * i], weights[2 * i + 1]);
#pragma unroll
    for (int i = 0; i < kDepth / 16; ++i) {
      const auto v = sm80::load_matrices<true>(line + 32 * i);
      Sums* tiles = reinterpret_cast<Sums*>(sums + 8 * i);
      sm80::multiply_add<T>(tiles[0], rounded, v.words[0] & kept[0], v.words[1] & kept[1]);
      sm80::multiply_add<T>(tiles[1], rounded, v.words[2] & kept[0], v.words[3] & kept[1]);
    }
  }
};

// Plain multiplications, which skip the tile's lower half if it has no rows.
template <int kDepth>
struct Products<float, kDepth> {
  static constexpr int kPitch = Staged<float, kDepth>::kPitch;

  static __device__ __forceinline__ void score(float (&scores)[kStepScores], const char* queries,
                                               const char* keys, int rows) {
#pragma unroll
    for (float& score : scores) score = 0.0f;
    queries += lane_row() * kPitch, keys += lane_column() * kPitch;
    rows > 8 ? score_halves<2>(scores, queries, keys) : score_halves<1>(scores, queries, keys);
  }

  static __device__ __forceinline__ void add_values(float (&sums)[kDepth / 2],
                                                    const float (&weights)[kStepScores],
                                                    const char* values, int rows) {
    values += lane_column() * sizeof(float);
    add_half<0>(sums, weights, values);
    if (rows > 8) add_half<1>(sums, weights, values);
  }

 private:
  template <int kHalves>
  static __device__ __forceinline__ void score_halves(float (&scores)[kStepScores],
                                                      const char* queries, const char* keys) {
#pragma unroll 4
    for (int byte = 0; byte < kDepth * 4; byte += sm80::kPackBytes) {
#pragma unroll
      for (int i = 0; i < kStepScores; ++i) {
        if (half_of(i) >= kHalves) continue;
        const auto q = *reinterpret_cast<const float4*>(queries + 8 * half_of(i) * kPitch + byte);
        const auto k = *reinterpret_cast<const float4*>(keys + column_of(i) * kPitch + byte);
        scores[i] += fmaf(q.x, k.x, fmaf(q.y, k.y, fmaf(q.z, k.z, q.w * k.w)));
      }
    }
  }

  template <int kHalf>
  static __device__ __forceinline__ void add_half(float (&sums)[kDepth / 2],
                                                  const float (&weights)[kStepScores],
                                                  const char* values) {
#pragma unroll 1
    for (int holder = 0; holder < 4; ++holder, values += 2 * kPitch) {
      float held[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        held[j] = __shfl_sync(kFullWarp, weights[j / 2 * 4 + 2 * kHalf + j % 2], holder, 4);
      }
#pragma unroll
      for (int i = 2 * kHalf; i < kDepth / 2; i += 4) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          const char* line = values + (j / 2 * 8 + j % 2) * kPitch;
          const float2 pair = *reinterpret_cast<const float2*>(line + column_of(i) * sizeof(float));
          sums[i] = fmaf(held[j], pair.x, sums[i]);
          sums[i + 1] = fmaf(held[j], pair.y, sums[i + 1]);
        }
      }
    }
  }
};

}  // namespace hpc::attention::decode
