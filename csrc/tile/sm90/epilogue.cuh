// An epilogue that hides behind the next tile's products. `capture` only rounds a finished sum
// into half as many registers; `drain` then activates and stores 32 columns of it at a time, each
// while the tensor cores work on one stage. A warp handles its own 16 rows, with no block barrier.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "tile/output.cuh"
#include "tile/scheduler.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::sm90 {

constexpr int kWarpRows = 16;
constexpr int kDrainColumns = 32;

template <int kTileN>
struct WarpScratch {
  cute::uint128_t staged[kWarpRows * kDrainColumns / 8];
  cute::uint128_t bias[kTileN / 8];
};

template <class T, int kTileN>
class WarpEpilogue {
  using Sum = Accumulator<T, kTileN>;
  static constexpr int kDrains = kTileN / kDrainColumns;

 public:
  __device__ WarpEpilogue(const Epilogue& params, const ProductSize& size,
                          WarpScratch<kTileN>& scratch, int warp)
      : params_(params), size_(size), scratch_(scratch), first_row_(warp * kWarpRows) {}

  // Before the tile's main loop, which hides the latency.
  __device__ __forceinline__ void request_bias(const Work& work) {
    if (!params_.bias || lane() >= kTileN / 8) return;
    const int column = work.column + 8 * lane();
    const int bytes = sizeof(T) * min(max(size_.n - column, 0), 8);
    const T* source = static_cast<const T*>(params_.bias) + (bytes ? column : 0);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(
                     cute::cast_smem_ptr_to_uint(&scratch_.bias[lane()])),
                 "l"(source), "r"(bytes)
                 : "memory");
  }

  // Scales 64 columns of the sum and adds the residual's, from a tile as the loader leaves it.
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
        values[0] = fmaf(params_.beta, pair.x, params_.alpha * values[0]);
        values[1] = fmaf(params_.beta, pair.y, params_.alpha * values[1]);
      }
    }
  }

  // The previous tile must have been drained.
  __device__ __forceinline__ void capture(const Sum& sum, const Work& work) {
    const float scale = params_.residual.data ? 1.0f : params_.alpha;
    if (params_.bias) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
      round<true>(sum, scale);
    } else {
      round<false>(sum, scale);
    }
    place_ = OutputPlace::at(size_, work.batch, work.row + first_row_ + lane() / 4,
                             work.column + lane() % 4 * 8);
    drained_ = 0;
  }

  __device__ __forceinline__ bool is_pending() const { return drained_ < kDrains; }

  __device__ __forceinline__ void drain() {
    // Shared memory turns pairs of columns into packs of eight, and picks the registers, so that
    // the code below it exists once.
#pragma unroll
    for (int i = 0; i < kDrains; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        store_fragments_if(i == drained_, &rounded_[8 * i + 4 * half],
                           staged(lane() % 16, 2 * half + lane() / 16));
      }
    }
    __syncwarp();
    Pack<T> packs[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      packs[i] = Pack<T>::load(reinterpret_cast<T*>(&staged(lane() / 4 + 8 * i, lane() % 4)));
    }
    __syncwarp();
    activate_and_store<8>(params_, size_.n, place_, packs);
    place_.offset += kDrainColumns;
    place_.columns_left -= kDrainColumns;
    ++drained_;
  }

  __device__ __forceinline__ void drain_all() {
#pragma unroll 1
    while (is_pending()) drain();
  }

  // For a part of a split sum, in place of `capture`. `tile` is row-major.
  __device__ __forceinline__ void store_partial(const Sum& sum, const Work& work, float* tile) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int row = first_row_ + lane() / 4 + 8 * half;
      if (work.row + row >= size_.m) break;
      auto* pairs = reinterpret_cast<float2*>(tile + row * kTileN) + lane() % 4;
#pragma unroll
      for (int group = 0; group < kTileN / 8; ++group) {
        const float* values = &sum.values[4 * group + 2 * half];
        pairs[4 * group] = {values[0], values[1]};
      }
    }
  }

 private:
  static __device__ __forceinline__ int lane() { return threadIdx.x % kWarpSize; }

  static __device__ __forceinline__ void load_fragments(const cute::uint128_t& line,
                                                        uint32_t (&pairs)[4]) {
    cute::SM75_U32x4_LDSM_N::copy(line, pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  // Given a branch, the compiler would index the registers at run time, in local memory.
  static __device__ __forceinline__ void store_fragments_if(bool condition, const uint32_t* pairs,
                                                            cute::uint128_t& line) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %5, 0;\n"
        "@p stmatrix.sync.aligned.x4.m8n8.shared.b16 [%0], {%1, %2, %3, %4}; }" ::"r"(
            cute::cast_smem_ptr_to_uint(&line)),
        "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3]), "r"(int{condition})
        : "memory");
  }

  // Swizzled, so that neither eight rows of a group nor two whole rows meet in a bank.
  __device__ __forceinline__ cute::uint128_t& staged(int row, int group) {
    return scratch_.staged[4 * row + (group ^ (row / 2 % 4))];
  }

  template <bool kBiased>
  __device__ __forceinline__ void round(const Sum& sum, float scale) {
#pragma unroll
    for (int group = 0; group < kTileN / 8; group += 4) {
      uint32_t biases[4] = {};
      // All eight rows of a fragment come from one address.
      if constexpr (kBiased) load_fragments(scratch_.bias[group + lane() / 8], biases);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float2 bias = kBiased ? unpack_pair<T>(biases[i / 2]) : float2{};
        const float* values = &sum.values[4 * group + 2 * i];
        rounded_[2 * group + i] =
            pack_pair<T>(fmaf(scale, values[0], bias.x), fmaf(scale, values[1], bias.y));
      }
    }
  }

  const Epilogue& params_;
  const ProductSize& size_;
  WarpScratch<kTileN>& scratch_;
  const int first_row_;
  uint32_t rounded_[Sum::kValues / 2];
  OutputPlace place_;
  int drained_ = kDrains;
};

}  // namespace hpc::sm90
