// The deferred epilogue of a sum whose left half is gates and whose right half is ups. The gate
// sees rounded sums, as it does after torch's own products, and as backward will.
#pragma once

#include "gemm/gated/output.h"
#include "tile/output.cuh"
#include "tile/sm90/held_sum.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::sm90 {

struct GatedScratch {
  StagedPiece gates, ups;
};

// `job.with_activation` names the activation, and `job.extent(work)` the output up to the tile's
// last row that may be written.
template <class T, int kColumns, class Job>
class GatedEpilogue {
 public:
  static constexpr int kPieces = HeldSum<kColumns>::kPieces;

  __device__ GatedEpilogue(const Job& job, const GatedOutput& output, GatedScratch& scratch,
                           int warp)
      : job_(job), output_(output), scratch_(scratch), first_row_(warp * kWarpRows) {}

  template <class Work>
  __device__ __forceinline__ void request_bias(const Work&) const {}
  __device__ __forceinline__ bool has_whole_packs() const { return true; }
  __device__ __forceinline__ bool is_pending() const { return drained_ < kPieces; }

  template <class Work>
  __device__ __forceinline__ void aim_at(const Work& work) {
    const int lane = threadIdx.x % kWarpSize;
    row_ = work.row + first_row_ + lane / 8;
    column_ = work.column + lane % 8 * 8;
    extent_ = job_.extent(work);
  }

  __device__ __forceinline__ void capture(const Accumulator<T, 2 * kColumns>& sum) {
#pragma unroll
    for (int i = 0; i < kColumns / 2; i += 2) {
      const float *gates = &sum.values[i], *ups = &sum.values[kColumns / 2 + i];
      gates_.pair(i / 4, i / 2 % 2) = pack_pair<T>(gates[0], gates[1]);
      ups_.pair(i / 4, i / 2 % 2) = pack_pair<T>(ups[0], ups[1]);
    }
    drained_ = 0;
  }

  template <Activation kKind>
  __device__ __forceinline__ void drain(int phase) {
    if (phase == 0) {
      __syncwarp();
      gates_.stage(drained_, scratch_.gates);
      ups_.stage(drained_, scratch_.ups);
      __syncwarp();
    }
    if (phase == 1 || phase == 2) store<kKind>(phase - 1);
    if (phase == 3) ++drained_;
  }

  __device__ __forceinline__ void flush() {
    if (!is_pending()) return;
    job_.with_activation([&]<Activation kKind>() {
#pragma unroll 1
      while (is_pending()) {
#pragma unroll
        for (int phase = 0; phase < 4; ++phase) drain<kKind>(phase);
      }
    });
  }

 private:
  template <Activation kKind>
  __device__ __forceinline__ void store(int pack) {
    const unsigned piece = drained_;
    const int row = row_ + piece % 2 * kPieceRows + pack * kPackRowStep;
    const int column = column_ + piece / 2 * kPieceColumns;
    const Pack<T> gate = scratch_.gates.own_pack<T>(pack), up = scratch_.ups.own_pack<T>(pack);
    const OutputPlace place = OutputPlace::at(extent_, 0, row, column);
    OutputPlace kept = place;
    if (!output_.ups) kept.offset += int64_t{row} * extent_.n;
    void* ups = output_.ups ? output_.ups : static_cast<T*>(output_.gates) + extent_.n;
    kept.store_whole(output_.gates, gate, output_.gates);
    kept.store_whole(ups, up, output_.gates);
    place.store_whole(output_.out,
                      Pack<T>::from([&](int j) { return activate<kKind, T>(gate[j]) * up[j]; }));
  }

  const Job& job_;
  const GatedOutput& output_;
  GatedScratch& scratch_;
  const int first_row_;
  HeldSum<kColumns> gates_, ups_;
  ProductSize extent_;
  int row_, column_, drained_ = kPieces;
};

}  // namespace hpc::sm90
