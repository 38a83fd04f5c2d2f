// Each row goes into registers once, is measured there, and is written out.
#include "device/row_share.cuh"
#include "reduction/moments.cuh"
#include "reduction/norm.h"
#include "reduction/parameters.cuh"
#include "reduction/row_ring.cuh"

namespace hpc {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSweepingThreads = 512;

// One thread's work on one row. W is the parameters' type.
template <class T, class W, int kPacks, bool kRagged>
class RowNormalizer {
 public:
  static constexpr int kSize = kPackSize<T>;
  static constexpr int kAffineRegisters = 2 * kSize * sizeof(W) / 4;

  RowShare<T, kPacks, kRagged> share;
  Pack<T> x[kPacks];

  __device__ __forceinline__ RowNormalizer(const NormForwardParams& params,
                                           const RowMeeting& meeting)
      : share(params.sweep.tiling), params_(params), reducer_(params.sweep.tiling, meeting) {}

  __device__ __forceinline__ void fetch_affine(int slot) {
    weight_[slot] = load_parameter<W>(params_.weight, 1.0f, share, slot);
    bias_[slot] = load_parameter<W>(params_.bias, -0.0f, share, slot);
  }

  __device__ __forceinline__ void store_total() {
    if (reducer_.only_measures()) return;
    T* total = share.part_of(params_.total, params_.sweep.tiling);
    share.for_each_pack([&](int slot) { share.store(total, slot, x[slot]); });
  }

  // The first kFetched slots have their parameters; the others' are fetched that far ahead.
  template <int kFetched>
  __device__ __forceinline__ void normalize() {
    const Moments moments = reducer_.whole_row(share, [&] { return measure_part(); });
    if (reducer_.only_measures()) return;
    const Standardizer standardize(moments, params_.per_column, params_.eps);
    T* out = share.part_of(params_.out, params_.sweep.tiling);
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) {
      if (kFetched == 0) fetch_affine(slot);
      if (share.holds(slot)) {
        const Pack<T> pack = afresh(x[slot]);
        const auto weight = afresh(weight_[slot]), bias = afresh(bias_[slot]);
        share.store(out, slot, Pack<T>::from([&](int i) {
                      return fmaf(standardize(pack[i]), weight[i], bias[i]);
                    }));
      }
      if (kFetched > 0 && slot + kFetched < kPacks) fetch_affine(slot + kFetched);
    }
  }

 private:
  // Stops the compiler from keeping a pack's fp32 values, which take twice the registers.
  template <class AnyPack>
  static __device__ __forceinline__ AnyPack afresh(AnyPack pack) {
    if constexpr (AnyPack::kPaired) {
      for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
    }
    return pack;
  }

  __device__ __forceinline__ Moments measure_about(float pivot) {
    float sum = 0, squares = 0;
    share.for_each_pack([&](int slot) {
      const Pack<T> pack = afresh(x[slot]);
      share.for_each_in(slot, [&](int i) {
        const float deviation = pack[i] - pivot;
        sum += deviation, squares += deviation * deviation;
      });
    });
    const auto [all] = reducer_.within_part(Sums<2>{sum, squares});
    return {static_cast<float>(share.count), pivot, params_.centered ? all[0] : 0, all[1]};
  }

  __device__ __forceinline__ Moments measure_part() {
    Moments part = measure_about(0);
    recenter(part, [&](float pivot) { part = measure_about(pivot); });
    return part;
  }

  const NormForwardParams& params_;
  RowReducer reducer_;
  Pack<W, kSize> weight_[kPacks], bias_[kPacks];
};

// A block for each row, or for a few narrow ones.
template <class T, class W, int kPacks, bool kRagged>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_forward_kernel(const __grid_constant__ NormForwardParams params, RowMeeting meeting) {
  using Row = RowNormalizer<T, W, kPacks, kRagged>;
  // What fits beside the row in 64 registers.
  constexpr int kFetched =
      std::min(kPacks, (kRagged || kPacks < 8 ? 32 - 4 * kPacks : 8) / Row::kAffineRegisters);
  constexpr int kAddends = kPacks == 8 ? 2 : kPacks;
  Row row(params, meeting);
  await_prior_kernels();

  row.share.load(params.x, row.x);
  if (params.residual.data) {
    const T* source = row.share.part_of(params.residual, row.share.row);
#pragma unroll
    for (int first = 0; first < kPacks; first += kAddends) {
      Pack<T> addends[kAddends];
#pragma unroll
      for (int i = 0; i < kAddends; ++i) addends[i] = row.share.load(source, first + i);
#pragma unroll
      for (int i = 0; i < kAddends; ++i) row.x[first + i] = row.x[first + i] + addends[i];
    }
    row.store_total();
  }
#pragma unroll
  for (int slot = 0; slot < kFetched; ++slot) row.fetch_affine(slot);
  row.template normalize<kFetched>();
}

// Persistent blocks that keep the parameters in registers: for rows so wide that these would not
// stay in L1, and for ragged ones, where each fetch has to shift them.
template <class T, class W, int kPacks, bool kRagged>
__global__ void __launch_bounds__(kMaxSweepingThreads, 1)
    norm_sweep_kernel(const __grid_constant__ NormForwardParams params, RowMeeting meeting) {
  // The registers have no room for an eighth slot's parameters, which each row fetches anew.
  constexpr int kKept = std::min(kPacks, 7);
  extern __shared__ float4 shared_memory[];
  const RowSweep& sweep = params.sweep;
  RowNormalizer<T, W, kPacks, kRagged> row(params, meeting);
  RowRing<T, kPacks> ring(shared_memory, sweep, params.residual.data ? 2 : 1);
  const int64_t stride = sweep.teams * thread_quotient(blockDim.x, sweep.tiling.threads);
  const auto refill = [&](int64_t next) {
    if (next < sweep.tiling.rows) {
      ring.copy(0, row.share, params.x, next);
      if (params.residual.data) ring.copy(1, row.share, params.residual, next);
    }
    ring.advance();
  };
  await_prior_kernels();

#pragma unroll 1
  for (int stage = 0; stage < sweep.stages; ++stage) refill(row.share.row + stage * stride);
#pragma unroll
  for (int slot = 0; slot < kKept; ++slot) row.fetch_affine(slot);
  for (int steps = static_cast<int>(sweep.steps); steps > 0; --steps) {
    ring.await();
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) row.x[slot] = ring.at(0, slot);
    if (params.residual.data) {
      row.share.for_each_pack([&](int slot) { row.x[slot] = row.x[slot] + ring.at(1, slot); });
      row.store_total();
    }
    refill(row.share.row + sweep.stages * stride);
    row.template normalize<kKept>();
    row.share.move_to(row.share.row + stride, sweep.tiling);
  }
}

template <class T, class W, bool kRagged>
void launch_forward(const Context& context, const NormForwardParams& params) {
  const auto& [tiling, teams, steps, stages] = params.sweep;
  const auto start = [&]<auto kKernel>() {
    launch_rows<kKernel, Moments>(context, tiling, teams, params.workspace, params,
                                  params.shared_bytes);
  };
  // What the registers hold; norm_plans.py has the same limits.
  constexpr int kMostPacks = sizeof(W) > sizeof(T) ? 4 : kRagged ? 7 : 8;
  if (stages == 0) {
    dispatch_value<2, 4, kRagged ? 4 : kMostPacks>(tiling.packs, [&]<int kPacks>() {
      start.template operator()<norm_forward_kernel<T, W, kPacks, kRagged>>();
    });
  } else {
    dispatch_value<4, kMostPacks>(tiling.packs, [&]<int kPacks>() {
      start.template operator()<norm_sweep_kernel<T, W, kPacks, kRagged>>();
    });
  }
}

}  // namespace

void norm_forward(const Context& context, const NormForwardParams& params) {
  const RowTiling& tiling = params.sweep.tiling;
  require(tiling.threads <= kWarpSize || tiling.block_rows() == 1, "no barrier shared by rows");
  dispatch_float(params.dtype, [&]<class T>() {
    dispatch_value<false, true>(params.fp32_parameters, [&]<bool kFp32>() {
      dispatch_value<false, true>(tiling.ragged, [&]<bool kRagged>() {
        launch_forward<T, std::conditional_t<kFp32, float, T>, kRagged>(context, params);
      });
    });
  });
}

}  // namespace hpc
