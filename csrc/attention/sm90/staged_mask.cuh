// A mask that the copy engine brings to shared memory, in boxes of 128 bytes of each query's row.
#pragma once

#include "attention/scores.cuh"
#include "attention/sm90/roles.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::attention::sm90 {

// Must be (part of) a __grid_constant__ kernel parameter. A mask that all queries share has boxes
// of one row.
class MaskSource {
 public:
  MaskSource() = default;
  MaskSource(const AttentionCall& call, int box_rows) {
    const auto& [values, states, kind] = call.scoring.mask;
    const AttentionSize& size = call.size;
    const int element_bytes = kind == MaskKind::kBoolean ? 1 : kind == MaskKind::kFp32 ? 4 : 2;
    box_keys_ = kBoxBytes / element_bytes;
    row_bits_ = values.row_stride ? ~0 : 0;
    box_bytes_ = (row_bits_ ? box_rows : 1) * kBoxBytes;
    if (kind == MaskKind::kNone) return;
    Planes planes = values;
    if (!row_bits_) planes.row_stride = ceil_div(size.keys, 16) * 16;
    map_ = {planes,
            element_bytes,
            size.batch,
            size.heads,
            row_bits_ ? size.queries : 1,
            size.keys,
            false,
            box_bytes_ / kBoxBytes};
  }

  __device__ __forceinline__ int box_keys() const { return box_keys_; }

  // For a whole warp: fills a stage for each box of kKeys keys.
  template <int kKeys, int kStageBytes>
  __device__ __forceinline__ void feed(Pipeline& ring, char* stages, int batch,
                                       ScorePlace place) const {
#pragma unroll 1
    for (int key = place.key; key < place.key + kKeys; key += box_keys_, ring.advance()) {
      if (leads_warp()) {
        map_.load(stages + ring.stage() * kStageBytes, ring.acquire(box_bytes_), key,
                  map_.place(batch, place.head, 0, 0, place.row & row_bits_));
      }
      __syncwarp();
    }
  }

  // Within a box. The second is for a multiple of 8 rows.
  __device__ __forceinline__ int offset(int row, int byte) const {
    return (row & row_bits_) * kBoxBytes + (byte ^ (row & row_bits_) % 8 * 16);
  }
  __device__ __forceinline__ int further(int rows) const { return rows * kBoxBytes & row_bits_; }

 private:
  HeadsMap map_;
  int box_keys_, box_bytes_, row_bits_;
};

namespace detail {

// An additive mask takes the product unscaled.
template <class M>
__device__ __forceinline__ void apply(float& score, M value, float scale) {
  if constexpr (sizeof(M) == 1) {
    if (!value) score = -INFINITY;
  } else {
    score = fmaf(score, scale, value);
  }
}

template <class M, bool kTransposed>
__device__ __forceinline__ void apply_square(float* scores, const char* line, float scale) {
  const auto square = sm80::load_matrices<kTransposed>(sm80::shared_address(line));
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float2 pair = unpack_pair<M>(square.words[i]);
    apply(scores[2 * i], pair.x, scale), apply(scores[2 * i + 1], pair.y, scale);
  }
}

}  // namespace detail

// Applies and frees the boxes of one `feed`, for the warp's 16 rows from `row` on.
template <class T, int kStageBytes, int kCount>
__device__ __forceinline__ void take_mask(float (&scores)[kCount], const Scoring& scoring,
                                          const MaskSource& source, Pipeline& ring,
                                          const char* stages, int row) {
  with_mask_type<T>(scoring.mask, [&]<class M>() {
    constexpr int kSize = sizeof(M), kBoxValues = kBoxBytes / kSize / 2;
    const int lane = threadIdx.x % kWarpSize;
    const int own = kSize == 2 ? source.offset(row + lane % 16, lane / 16 * 16)
                               : source.offset(row + lane_row(), lane_column() * kSize);
#pragma unroll
    for (int first = 0; first < kCount; first += kBoxValues) {
      ring.await_full();
      const char* box = stages + ring.stage() * kStageBytes;
#pragma unroll
      for (int i = 0; i < kBoxValues; i += kSize == 2 ? 8 : 2) {
        if (first + i >= kCount) continue;
        const char* line = box + (own ^ column_of(i) * kSize) + source.further(8 * half_of(i));
        if constexpr (kSize == 2) {
          detail::apply_square<M, false>(&scores[first + i], line, scoring.scale);
        } else {
          const auto pair = Pack<M, 2>::load(reinterpret_cast<const M*>(line));
          detail::apply(scores[first + i], pair.words[0], scoring.scale);
          detail::apply(scores[first + i + 1], pair.words[1], scoring.scale);
        }
      }
      __syncwarp();
      release(ring);
    }
  });
}

// The same for transposed scores. The warp has 16 of the kKeys keys, from `key` on.
template <class T, int kStageBytes, int kKeys, int kCount>
__device__ __forceinline__ void take_transposed_mask(float (&scores)[kCount],
                                                     const Scoring& scoring,
                                                     const MaskSource& source, Pipeline& ring,
                                                     const char* stages, int key) {
  with_mask_type<T>(scoring.mask, [&]<class M>() {
    constexpr int kSize = sizeof(M), kBoxKeys = kBoxBytes / kSize;
    const auto pass_over = [&](int boxes) {
#pragma unroll 1
      for (int i = 0; i < boxes; ++i, release(ring)) ring.await_full();
    };
    const int lane = threadIdx.x % kWarpSize, byte = key % kBoxKeys * kSize;
    pass_over(key / kBoxKeys);
    ring.await_full();
    const char* box = stages + ring.stage() * kStageBytes;
#pragma unroll
    for (int i = 0; i < kCount; i += kSize == 2 ? 8 : 1) {
      const char* rows = box + source.further(i / 4 * 8);
      if constexpr (kSize == 2) {
        const int own = source.offset(lane / 16 * 8 + lane % 8, byte + lane / 8 % 2 * 16);
        detail::apply_square<M, true>(&scores[i], rows + own, scoring.scale);
      } else {
        const int own =
            source.offset(lane_column() + i % 2, byte + (lane_row() + 8 * half_of(i)) * kSize);
        detail::apply(scores[i], *reinterpret_cast<const M*>(rows + own), scoring.scale);
      }
    }
    __syncwarp();
    release(ring);
    pass_over((kKeys - 1) / kBoxKeys - key / kBoxKeys);
  });
}

// What precedes them.
template <class T, int kCount>
__device__ __forceinline__ void scale_before_mask(float (&scores)[kCount], const Scoring& scoring,
                                                  bool is_masked) {
  if (!scoring.scales_late() && !(is_masked && scoring.mask.is_additive())) {
    scale_and_cap<T>(scores, scoring);
  }
}

}  // namespace hpc::attention::sm90
