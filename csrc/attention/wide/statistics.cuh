// Backward's weights in fp32. The forward pass may have come from another kernel, which rounded the
// scores otherwise, and its logarithms are rounded too. So the kernel that holds queries adds up
// its own weights, divides by their total, and leaves better statistics for the one that holds
// keys.
//
// A delta comes from forward's output, and so is a little off what these weights would give. The
// gradient of q has that error times the row's mean key, which is large if the keys have much in
// common. The slopes' total tells the error, and one more product in bf16 gives the mean.
#pragma once

#include "attention/delta.cuh"
#include "attention/weights.cuh"
#include "attention/wide/rows.cuh"
#include "attention/wide/wide.h"

namespace hpc::attention::wide {

// As `RowStatistics`, but with the logarithm as it was stored: scaling would round it again.
struct ExactStatistics {
  float lse, delta, peak;

  // A huge score may be far from forward's, which must not make its weight overflow.
  __device__ __forceinline__ float weight(float score, float most_power = 0.0f) const {
    const float power = score - peak - lse;
    return fast_exp2((power > most_power ? most_power : power) * kLog2E);
  }
};

// For a lane's two queries, the first of which is `row`.
class HeldStatistics {
  // Enough for a weight of one to be seen as it is, rounding error included.
  static constexpr float kMostPower = 1.0f / 16;

 public:
  // Also stores their deltas. Warps that have the same rows store the same values.
  __device__ __forceinline__ HeldStatistics(const AttentionCall& call, const DeltaTensors& tensors,
                                            const Sequence& sequence, int head, int row) {
    const int64_t index = sequence.statistic(call.size, head, row);
    const int rows_left = sequence.queries - row;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const bool exists = 8 * half < rows_left;
      rows_[half].lse = exists ? call.lse[index + 8 * half] : -INFINITY;
      rows_[half].peak = exists && call.peaks ? call.peaks[index + 8 * half] : 0.0f;
    }
    float deltas[2];
    find_deltas<float, 4>(deltas, tensors,
                          {sequence.batch, head, sequence.query_start + row, rows_left, index},
                          call.size.value_depth);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      rows_[half].delta = deltas[half];
      if (rows_[half].lse == -INFINITY) rows_[half].lse = INFINITY;
    }
  }

  // As `weigh_and_slope`. A score is first multiplied by `unit`. `rough` receives pairs of weights
  // in bf16, before dropout.
  template <bool kGeneral, int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount], float (&grads)[kCount],
                                        uint32_t* rough, float unit, const Scoring& scoring,
                                        const Dropout& dropout, int batch, ScorePlace place) {
    float added[2] = {}, slopes[2] = {}, before = 0.0f;
    const auto weight = [&](int i) {
      const float own = rows_[half_of(i)].weight(__fmul_rn(scores[i], unit), kMostPower);
      added[half_of(i)] += own;
      if (i % 2) rough[i / 2] = pack_pair<bf16>(before, own);
      return before = own;
    };
    weigh_and_slope<kGeneral, false>(scores, grads, scoring, dropout, batch, place, weight,
                                     [&](int i) { return rows_[half_of(i)].delta; });
#pragma unroll
    for (int i = 0; i < kCount; ++i) slopes[half_of(i)] += grads[i];
    totals_[0] += added[0], totals_[1] += added[1];
    slopes_[0] += slopes[0], slopes_[1] += slopes[1];
  }

  // Mends the sums for the gradient of q, and returns what they are to be multiplied by. `centres`
  // are the sums of the keys under the rough weights.
  template <int kCount>
  __device__ __forceinline__ float2 close(float (&sums)[kCount], const float (&centres)[kCount],
                                          const AttentionCall& call, const float* lse_grad,
                                          const Refined& refined, int head, int64_t statistic,
                                          int rows_left, bool stores) const {
    const auto add = [](float a, float b) { return a + b; };
    const float sink = call.scoring.sinks ? call.scoring.sinks[head] : -INFINITY;
    float factors[2], errors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ExactStatistics& own = rows_[half];
      const bool exists = 8 * half < rows_left;
      const float sunk = own.weight(sink, kMostPower);
      float total = join_in_row(totals_[half], add) + sunk;
      if (!(total > 0.0f)) total = 1.0f;
      factors[half] = __fdividef(call.scoring.scale, total);
      // With the sink's, exact slopes add up to the logarithm's gradient. Under a cap they do not.
      errors[half] = __fdividef(fmaf(-sunk, own.delta, join_in_row(slopes_[half], add)), total);
      if (lse_grad && exists) errors[half] -= lse_grad[statistic + 8 * half];
      if (call.scoring.softcap != 0.0f) errors[half] = 0.0f;
      if (stores && exists && threadIdx.x % 4 == 0) {
        // The larger part is subtracted from a score first.
        refined.peaks[statistic + 8 * half] = call.peaks ? own.peak : own.lse;
        refined.lse[statistic + 8 * half] = logf(total) + (call.peaks ? own.lse : 0.0f);
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) sums[i] = fmaf(-errors[half_of(i)], centres[i], sums[i]);
    return {factors[0], factors[1]};
  }

 private:
  ExactStatistics rows_[2];
  float totals_[2] = {}, slopes_[2] = {};
};

// As `add_to_mask_gradient`. Many terms, added one at a time, need fp64 to come out right in fp32.
template <int kCount>
__device__ __forceinline__ void add_to_mask_sums(const float (&slopes)[kCount], const Planes& sums,
                                                 const Refined& refined, const Sequence& sequence,
                                                 ScorePlace place) {
  if (!refined.mask_grad_is_fp64) return add_to_mask_gradient(slopes, sums, sequence, place);
  const int row = place.row + lane_row(), key = place.key + lane_column();
  double* line = sums.row<double>(sequence.batch, place.head, row) + key;
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    if (8 * half_of(i) < sequence.queries - row && column_of(i) < sequence.keys - key)
      atomicAdd(line + 8 * half_of(i) * sums.row_stride + column_of(i), double{slopes[i]});
  }
}

// For the queries of a step, in the shared memory of a block that holds keys.
template <int kStep>
struct alignas(16) StreamedStatistics {
  static constexpr int kKinds = 3;
  float values[kKinds][kStep];

  // Where a kind comes from. Past the last query any finite value does, since its scores are
  // hidden.
  static __device__ __forceinline__ const float* source(const Refined& refined, const float* deltas,
                                                        int kind) {
    return kind == 0 ? refined.lse : kind == 1 ? deltas : refined.peaks;
  }

  // As `HeldStatistics::weigh`, for transposed scores.
  template <bool kGeneral>
  __device__ __forceinline__ void weigh(float (&scores)[kStep / 2], float (&grads)[kStep / 2],
                                        float unit, const Scoring& scoring, const Dropout& dropout,
                                        int batch, ScorePlace place) const {
    const auto of = [&](int kind, int i) {
      const auto pair = reinterpret_cast<const float2&>(values[kind][lane_column() + i / 4 * 8]);
      return i % 2 ? pair.y : pair.x;
    };
    const auto weight = [&](int i) {
      return ExactStatistics{of(0, i), 0.0f, of(2, i)}.weight(__fmul_rn(scores[i], unit));
    };
    weigh_and_slope<kGeneral, true>(scores, grads, scoring, dropout, batch, place, weight,
                                    [&](int i) { return of(1, i); });
  }
};

}  // namespace hpc::attention::wide
