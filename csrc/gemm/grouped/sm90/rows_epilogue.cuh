// The deferred epilogue for a sum whose columns are a slice of a group. A warp holds 16 features of
// each of the slice's rows, and drains them in pieces of 32 rows, as far as the slice reaches.
#pragma once

#include <cute/arch/copy_sm90.hpp>

#include "gemm/grouped/sm90/job.cuh"
#include "tile/output.cuh"

namespace hpc::sm90 {

// Zero where there is none, as in the tail.
template <class Bits>
__device__ __forceinline__ Bits bias_of(const GroupedProduct& product, int group, int feature) {
  const auto [data, group_stride, stride] = product.bias;
  const bool exists = data && group < product.groups.count && feature < product.n;
  return exists ? static_cast<const Bits*>(data)[group * group_stride + feature * stride] : 0;
}

// Two halves of 16 rows, each of four 8 x 8 blocks.
struct RowsScratch {
  cute::uint128_t lines[2][kWarpSize];
};

template <class T, int kTileN>
class RowsEpilogue {
  using Sum = Accumulator<T, kTileN>;
  static constexpr int kHalfRows = 16, kPieceRows = 2 * kHalfRows;

 public:
  static constexpr int kPieces = kTileN / kPieceRows;

  __device__ RowsEpilogue(const GroupedProduct& product, RowsScratch& scratch, int warp)
      : product_(product), scratch_(scratch), first_feature_(warp * 16) {}

  __device__ __forceinline__ void request_bias(const GroupedWork& work) {
    if (!product_.bias.data || product_.out_dtype == DType::kFp32) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int feature = work.row + first_feature_ + lane() / 4 + 8 * half;
      biases_[half] = bias_of<uint16_t>(product_, work.group, feature);
    }
  }

  // Once the previous tile is drained.
  __device__ __forceinline__ void aim_at(const GroupedWork& work) {
    const int line = lane() / 2, along = lane() % 2 * 8;
    const int row = work.column + (is_transposed() ? along : line);
    const int feature = work.row + first_feature_ + (is_transposed() ? line : along);
    target_ =
        static_cast<T*>(product_.out) + (is_transposed() ? int64_t{feature} * product_.m + row
                                                         : int64_t{row} * product_.n + feature);
    row_ = row - work.begin;
    rows_ = feature < product_.n ? work.end - work.begin : 0;
    features_left_ = product_.n - feature;
    const int bounds = is_transposed() ? product_.m | work.begin | work.end : product_.n;
    // Shuffled values are known to be the same in the whole warp.
    has_whole_packs_ = __shfl_sync(kFullWarp, bounds, 0) % kPackSize<T> == 0;
    pieces_ = __shfl_sync(kFullWarp, ceil_div<unsigned>(work.end - work.column, kPieceRows), 0);
    drained_ = pieces_;
  }

  __device__ __forceinline__ void capture(const Sum& sum) {
    if (product_.bias.data) {
      const float2 biases = unpack_pair<T>(biases_[0] | biases_[1] << 16);
      round(sum, [&](float value, int half) { return value + (half ? biases.y : biases.x); });
    } else {
      round(sum, [](float value, int) { return value; });
    }
    if (is_transposed()) {
      // Undoes the transposition that `fetch` will make.
#pragma unroll
      for (uint32_t& pair : rounded_) {
        asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %0;" : "+r"(pair));
      }
    }
    drained_ = 0;
  }

  __device__ __forceinline__ bool is_pending() const { return drained_ < pieces_; }
  __device__ __forceinline__ bool has_whole_packs() const { return has_whole_packs_; }

  // One of the four phases of draining a piece, with no branch. Packs must be whole.
  template <Activation>
  __device__ __forceinline__ void drain(int phase) {
    if (phase == 0) fetch();
    if (phase == 1 || phase == 2) store_whole(phase - 1, has_row(phase - 1, 0));
    if (phase == 3) advance();
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    for (; is_pending(); advance()) {
      fetch();
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        has_whole_packs_ ? store_whole(half, has_row(half, 0)) : store_ragged(half);
      }
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }
  __device__ __forceinline__ bool is_transposed() const { return product_.cut == Cut::kColumns; }

  template <class Total>
  __device__ __forceinline__ void round(const Sum& sum, Total total) {
#pragma unroll
    for (int i = 0; i < Sum::kValues / 2; ++i) {
      rounded_[i] =
          pack_pair<T>(total(sum.values[2 * i], i % 2), total(sum.values[2 * i + 1], i % 2));
    }
  }

  // Swizzled, so that two blocks that lie side by side do not meet in a bank.
  __device__ __forceinline__ cute::uint128_t& line(int half, int row_block, int feature_block,
                                                   int index) {
    const int swizzled = index ^ 4 * (row_block ^ feature_block);
    return scratch_.lines[half][16 * row_block + 8 * feature_block + swizzled];
  }

  // Shared memory turns pairs into packs of eight.
  __device__ __forceinline__ void fetch() {
    __syncwarp();
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t* pairs = &rounded_[4 * half];
      cute::SM90_U16x8_STSM_T::copy(pairs[0], pairs[1], pairs[2], pairs[3],
                                    line(half, lane() / 16, lane() / 8 % 2, lane() % 8));
    }
    __syncwarp();
    const int across = lane() / 16, along = lane() % 2;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      packs_[half] = Pack<T>::load(
          reinterpret_cast<T*>(&line(half, is_transposed() ? along : across,
                                     is_transposed() ? across : along, lane() / 2 % 8)));
    }
  }

  __device__ __forceinline__ void advance() {
    // Registers have no index at run time, so the next piece moves to the front.
#pragma unroll
    for (int i = 8; i < Sum::kValues / 2; ++i) rounded_[i - 8] = rounded_[i];
    ++drained_;
    row_ += kPieceRows;
    target_ = target(2);
  }

  __device__ __forceinline__ bool has_row(int half, int further) const {
    return static_cast<unsigned>(row_ + half * kHalfRows + further) < rows_;
  }

  __device__ __forceinline__ T* target(int half) const {
    return target_ + int64_t{half * kHalfRows} * (is_transposed() ? 1 : product_.n);
  }

  __device__ __forceinline__ void store_whole(int half, bool wanted) const {
    store_if(wanted, target(half), packs_[half]);
  }

  __device__ __forceinline__ void store_ragged(int half) const {
    const auto has = [&](int j) {
      return is_transposed() ? has_row(half, j) : has_row(half, 0) && j < features_left_;
    };
    if (reinterpret_cast<uintptr_t>(target(half)) % sizeof(Pack<T>) == 0 && has(0) && has(7)) {
      return store_whole(half, true);
    }
#pragma unroll
    for (int j = 0; j < kPackSize<T>; ++j) {
      const uint16_t bits = packs_[half].words[j / 2] >> (j % 2 * 16);
      store_if(has(j), target(half) + j, bits);
    }
  }

  const GroupedProduct& product_;
  RowsScratch& scratch_;
  const int first_feature_;
  uint32_t rounded_[Sum::kValues / 2];
  uint32_t biases_[2] = {};
  Pack<T> packs_[2];
  // The lane's next pack, its row among the slice's rows, and how many those are.
  T* target_;
  int row_, features_left_;
  unsigned rows_;
  int pieces_ = 0, drained_ = 0;
  bool has_whole_packs_ = false;
};

}  // namespace hpc::sm90
