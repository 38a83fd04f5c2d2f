// A thread's walk down a strip of columns, with the filter and the unfinished rows in registers.
// Each row of the source is loaded and converted once, and serves every row of the filter.
#pragma once

#include "conv/depthwise/cursor.cuh"
#include "conv/depthwise/depthwise.h"
#include "core/rows.h"

namespace hpc::conv::depthwise {

// An axis in cells, each of kDown places of the source and kUp places of the target. A cell of the
// target reads kSlots cells of the source, starting with its own.
template <int kTaps_, int kDown_, int kUp_>
struct Cells {
  static constexpr int kTaps = kTaps_, kDown = kDown_, kUp = kUp_, kStride = kDown * kUp;
  static constexpr int kSlots = ceil_div(kTaps, kStride);
  // With this, cells start where the target does if the padding is the usual half of the filter.
  static constexpr int kPhase = kUp > 1 ? kTaps / 2 % 2 : 0;

  // The tap that joins place `down` of the source's cell to place `up` of the target's, or -1.
  static __device__ constexpr int tap(int slot, int down, int up) {
    const int index = kStride * slot + down + kPhase - up;
    return index < kTaps ? index : -1;
  }

  static __device__ int first_target(const Window& window, int cell) {
    return cell * kUp - (kUp > 1 ? (window.padding + kPhase) & 1 : 0);
  }

  static __device__ int first_source(const Window& window, int cell) {
    if (kUp == 1) return cell * kDown - window.padding;
    return (first_target(window, cell) + kPhase - window.padding) >> 1;
  }
};

// What one kernel is compiled for. A filter of one row may have fewer taps than kColumns.
template <class T_, int kRows, int kColumns, int kDown, int kUp, int kCells_, int kChannels_,
          bool kFilters_, bool kCorrelates_>
struct StripShape {
  using T = T_;
  using Rows = Cells<kRows, kDown, kUp>;
  using Columns = Cells<kColumns, kDown, kUp>;
  static constexpr int kCells = kCells_, kChannels = kChannels_, kTaps = kRows * kColumns;
  static constexpr bool kFilters = kFilters_, kCorrelates = kCorrelates_;
  static constexpr bool kFuses = kFilters && !kCorrelates && kUp == 1;
  static constexpr int kWidth = kCells * kUp;
  static constexpr int kSpan = (kCells - 1) * kDown + (kUp > 1 ? Columns::kSlots : kColumns);
  static_assert(!kCorrelates || kUp == 1);

  using Word = depthwise::Word<T, kChannels>;
  using PerTap = float[kTaps + 1][kChannels];  // The bias is last.

  static __device__ bool has_column(const Pass& pass, int tap) {
    return kRows > 1 || tap < pass.columns.taps;
  }
};

// `port` has read_source(words), read_partner(words) and write(values), each for the next row.
// The bias's gradient is the partner's sum or, when both gradients are made, the source's. Then
// neighbouring strips overlap, and only the last in each direction counts the overlap.
template <class S, class Port>
__device__ __forceinline__ void slide_down(const Pass& pass, int rows, bool is_last_band,
                                           bool is_last_strip, Port& port,
                                           const typename S::PerTap& weights,
                                           typename S::PerTap& sums) {
  using Rows = S::Rows;
  using Columns = S::Columns;
  constexpr int kSlots = Rows::kSlots, kDown = Rows::kDown, kUp = Rows::kUp;
  constexpr int kChannels = S::kChannels;
  // In each step, slot s holds the cell that began s steps ago.
  float open[kSlots][kUp][S::kWidth][kChannels] = {};
  float partners[kSlots][S::kWidth][kChannels] = {};
  typename S::Word next[kDown][S::kSpan], next_partner[S::kWidth] = {};
  const auto fetch = [&](int step) {
#pragma unroll
    for (auto& words : next) port.read_source(words);
    if (S::kCorrelates && step < rows) port.read_partner(next_partner);
  };

  const int steps = rows + kSlots - 1;
  fetch(0);
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    float source[kDown][S::kSpan][kChannels];
#pragma unroll
    for (int i = 0; i < kDown * S::kSpan; ++i) {
      next[i / S::kSpan][i % S::kSpan].to(source[i / S::kSpan][i % S::kSpan]);
    }
    if constexpr (S::kCorrelates) {
#pragma unroll
      for (int j = 0; j < S::kWidth; ++j) {
#pragma unroll
        for (int i = kSlots * kChannels - 1; i >= kChannels; --i) {
          partners[i / kChannels][j][i % kChannels] = partners[i / kChannels - 1][j][i % kChannels];
        }
        next_partner[j].to(partners[0][j]);
      }
#pragma unroll
      for (int c = 0; c < kChannels; ++c) {
        float own = 0, overlap = 0;
#pragma unroll
        for (int j = 0; j < (S::kFilters ? S::kSpan : S::kWidth); ++j) {
          (j < S::kWidth ? own : overlap) += S::kFilters ? source[0][j][c] : partners[0][j][c];
        }
        if (S::kFilters && is_last_strip) own += overlap;
        if (step < rows || (S::kFilters && is_last_band)) sums[S::kTaps][c] += own;
      }
    }

#pragma unroll
    for (int slot = kSlots - 1; slot >= 0; --slot) {
      // A large filter first stores its finished row, which frees the registers for the next.
      if (slot == std::min(kSlots - 1, 5) && step + 1 < steps) fetch(step + 1);
      if (kSlots > 1 && static_cast<unsigned>(step - slot) >= static_cast<unsigned>(rows)) continue;
      // A cell's first product moves it on to its next slot, at no cost.
#pragma unroll
      for (int i = 0; i < kUp * S::kWidth * kChannels; ++i) {
        const int up = i / kChannels / S::kWidth, j = i / kChannels % S::kWidth, c = i % kChannels;
        open[slot][up][j][c] = slot ? open[max(slot - 1, 0)][up][j][c] : weights[S::kTaps][c];
      }
#pragma unroll
      for (int phase = 0; phase < Rows::kStride; ++phase) {
        const int down = phase % kDown, up = phase % kUp, r = Rows::tap(slot, down, up);
#pragma unroll
        for (int across = 0; across < Columns::kSlots * Columns::kStride; ++across) {
          const int ahead = across / Columns::kStride, right = across % kDown, part = across % kUp;
          const int s = Columns::tap(ahead, right, part), tap = r * Columns::kTaps + s;
          if (r < 0 || s < 0 || !S::has_column(pass, s)) continue;
#pragma unroll
          for (int i = 0; i < S::kCells * kChannels; ++i) {
            const int cell = i % S::kCells, c = i / S::kCells, j = cell * kUp + part;
            const float value = source[down][(cell + ahead) * kDown + right][c];
            float& total = open[slot][up][j][c];
            if (S::kFilters) total = fmaf(value, weights[tap][c], total);
            if (S::kCorrelates) sums[tap][c] = fmaf(value, partners[slot][j][c], sums[tap][c]);
          }
        }
      }
      if (S::kFilters && slot == kSlots - 1) {
#pragma unroll
        for (auto& values : open[slot]) port.write(values);
      }
    }
  }
}

}  // namespace hpc::conv::depthwise
