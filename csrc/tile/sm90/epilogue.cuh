// An epilogue that hides behind the next tile's products. `capture` only rounds a finished sum
// into half as many registers. Each later step drains a piece of 8 rows by 64 columns, between its
// own instructions, and `flush` does the rest. A warp handles its own 16 rows, alone.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "tile/output.cuh"
#include "tile/scheduler.cuh"
#include "tile/sm90/held_sum.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::sm90 {

template <int kTileN>
struct WarpScratch {
  StagedPiece staged;
  cute::uint128_t bias[kTileN / 8];
};

template <class T, int kTileN>
class WarpEpilogue {
  using Sum = Accumulator<T, kTileN>;

 public:
  static constexpr int kPieces = HeldSum<kTileN>::kPieces;

  __device__ WarpEpilogue(const Epilogue& params, const ProductSize& size,
                          WarpScratch<kTileN>& scratch, int warp)
      : params_(params), size_(size), scratch_(scratch), first_row_(warp * kWarpRows) {}

  // Once the previous tile is drained.
  __device__ __forceinline__ void aim_at(const Work& work) {
    place_ = OutputPlace::at(size_, work.batch, work.row + first_row_ + lane() / 8,
                             work.column + lane() % 8 * 8);
  }

  // Before the tile's main loop, which hides the latency.
  __device__ __forceinline__ void request_bias(const Work& work) {
    __syncwarp();
    if (!params_.bias || work.partial >= 0 || lane() >= kTileN / 8) return;
    const int column = work.column + 8 * lane();
    const int bytes = sizeof(T) * min(max(size_.n - column, 0), 8);
    const T* source = static_cast<const T*>(params_.bias) + (bytes ? column : 0);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(
                     cute::cast_smem_ptr_to_uint(&scratch_.bias[lane()])),
                 "l"(source), "r"(bytes)
                 : "memory");
  }

  // Before `add_residual`, after which `capture` could no longer do it.
  __device__ __forceinline__ void scale(Sum& sum) const {
    if (params_.alpha == 1.0f) return;
#pragma unroll
    for (float& value : sum.values) value *= params_.alpha;
  }

  // Adds 64 columns of the residual, from a tile as the loader leaves it.
  __device__ __forceinline__ void add_residual(Sum& sum, int square, const char* tile) {
    const int row = first_row_ + lane() % 16;
    const auto* line = reinterpret_cast<const cute::uint128_t*>(tile + row * kBoxBytes);
#pragma unroll
    for (int group = 0; group < 8; group += 2) {
      uint32_t pairs[4];
      load_fragments(line[(group + lane() / 16) ^ (lane() % 8)], pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(pairs[i]);
        float* values = &sum.values[32 * square + 4 * group + 2 * i];
        values[0] = fmaf(params_.beta, pair.x, values[0]);
        values[1] = fmaf(params_.beta, pair.y, values[1]);
      }
    }
  }

  __device__ __forceinline__ void capture(const Sum& sum) {
    const float factor = params_.residual.data ? 1.0f : params_.alpha;
    if (params_.bias) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
      round([&](float value, float bias) { return fmaf(factor, value, bias); }, sum);
    } else if (factor != 1.0f) {
      round([&](float value) { return factor * value; }, sum);
    } else {
      round([](float value) { return value; }, sum);
    }
    drained_ = 0;
  }

  __device__ __forceinline__ bool is_pending() const { return drained_ < kPieces; }

  __device__ __forceinline__ bool has_whole_packs() const { return size_.n % kPackSize<T> == 0; }

  // One of the four phases of draining a piece, with no branch. Rows must be whole packs.
  template <Activation kKind>
  __device__ __forceinline__ void drain(int phase) {
    if (phase == 0) fetch(drained_);
    if (phase == 1 || phase == 2) store_whole<kKind>(drained_, phase - 1);
    if (phase == 3) ++drained_;
  }

  __device__ __forceinline__ void flush() {
    if (!is_pending()) return;
    if (params_.activation == Activation::kNone && has_whole_packs()) {
      // Unrolled, since a small product spends much of its time here.
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        if (piece < drained_) continue;
        fetch(piece);
        store_whole<Activation::kNone>(piece, 0);
        store_whole<Activation::kNone>(piece, 1);
      }
    } else {
#pragma unroll 1
      for (int piece = drained_; piece < kPieces; ++piece) {
        fetch(piece);
        activate_and_store(params_, place_of(piece), kPackRowStep, packs_[0], packs_[1]);
      }
    }
    drained_ = kPieces;
  }

  // For a part of a split sum, in place of `capture`.
  __device__ __forceinline__ void store_partial(const Sum& sum, const Work& work, float* tile) {
    if (work.row + first_row_ + lane() / 4 >= size_.m) return;
    auto* quads = reinterpret_cast<float4*>(tile + first_row_ * kTileN) + lane();
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
      const float* values = &sum.values[4 * group];
      quads[group * kWarpSize] = {values[0], values[1], values[2], values[3]};
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  static __device__ __forceinline__ void load_fragments(const cute::uint128_t& line,
                                                        uint32_t (&pairs)[4]) {
    cute::SM75_U32x4_LDSM_N::copy(line, pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  __device__ __forceinline__ void fetch(int piece) {
    __syncwarp();
    held_.stage(piece, scratch_.staged);
    __syncwarp();
#pragma unroll
    for (int i = 0; i < 2; ++i) packs_[i] = scratch_.staged.template own_pack<T>(i);
  }

  __device__ __forceinline__ OutputPlace place_of(unsigned piece) const {
    return place_.moved(piece % 2 * kPieceRows, piece / 2 * kPieceColumns);
  }

  template <Activation kKind>
  __device__ __forceinline__ void store_whole(int piece, int pack) {
    const OutputPlace place = place_of(piece).moved(pack * kPackRowStep);
    if (kKind != Activation::kNone) place.store_whole(params_.kept, packs_[pack], params_.kept);
    place.store_whole(params_.out, activated<kKind>(packs_[pack]));
  }

  // `total` takes a sum and, if it wants it, the column's bias.
  template <class Total>
  __device__ __forceinline__ void round(Total total, const Sum& sum) {
    constexpr bool kBiased = std::is_invocable_v<Total, float, float>;
    uint32_t biases[4];
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
      // All eight rows of a fragment come from one address.
      if (kBiased && group % 4 == 0) load_fragments(scratch_.bias[group + lane() / 8], biases);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* values = &sum.values[4 * group + 2 * half];
        uint32_t& pair = held_.pair(group, half);
        if constexpr (kBiased) {
          const float2 bias = unpack_pair<T>(biases[group % 4]);
          pair = pack_pair<T>(total(values[0], bias.x), total(values[1], bias.y));
        } else {
          pair = pack_pair<T>(total(values[0]), total(values[1]));
        }
      }
    }
  }

  const Epilogue& params_;
  const ProductSize& size_;
  WarpScratch<kTileN>& scratch_;
  const int first_row_;
  HeldSum<kTileN> held_;
  Pack<T> packs_[2];
  OutputPlace place_;
  int drained_ = kPieces;
};

}  // namespace hpc::sm90
