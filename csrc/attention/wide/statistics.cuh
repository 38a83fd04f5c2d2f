// Backward's weights in fp32. The forward pass may have come from another kernel, which rounded the
// scores otherwise, and its logarithms are rounded too. So the kernel that holds queries adds up
// its own weights, divides by their total, and leaves better statistics for the one that holds
// keys.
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

  // As `weigh_and_slope`. A score is first multiplied by `unit`.
  template <bool kGeneral, int kCount>
  __device__ __forceinline__ void weigh(float (&scores)[kCount], float (&grads)[kCount], float unit,
                                        const Scoring& scoring, const Dropout& dropout, int batch,
                                        ScorePlace place) {
    float added[2] = {};
    const auto weight = [&](int i) {
      const float own = rows_[half_of(i)].weight(__fmul_rn(scores[i], unit), kMostPower);
      added[half_of(i)] += own;
      return own;
    };
    weigh_and_slope<kGeneral, false>(scores, grads, scoring, dropout, batch, place, weight,
                                     [&](int i) { return rows_[half_of(i)].delta; });
    totals_[0] += added[0], totals_[1] += added[1];
  }

  // Returns what the sums for the gradient of q are to be multiplied by.
  __device__ __forceinline__ float2 close(const AttentionCall& call, const Refined& refined,
                                          int head, int64_t statistic, int rows_left) const {
    const float sink = call.scoring.sinks ? call.scoring.sinks[head] : -INFINITY;
    float factors[2];
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const ExactStatistics& own = rows_[half];
      float total = join_in_row(totals_[half], [](float a, float b) { return a + b; });
      total += own.weight(sink, kMostPower);
      if (!(total > 0.0f)) total = 1.0f;
      factors[half] = __fdividef(call.scoring.scale, total);
      if (threadIdx.x % 4 == 0 && 8 * half < rows_left) {
        // The larger part is subtracted from a score first.
        refined.peaks[statistic + 8 * half] = call.peaks ? own.peak : own.lse;
        refined.lse[statistic + 8 * half] = logf(total) + (call.peaks ? own.lse : 0.0f);
      }
    }
    return {factors[0], factors[1]};
  }

 private:
  ExactStatistics rows_[2];
  float totals_[2] = {};
};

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
