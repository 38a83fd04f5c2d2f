// Each row goes into registers once, is measured there, and is written out.
#include "device/row_share.cuh"
#include "reduction/moments.cuh"
#include "reduction/norm.h"
#include "reduction/parameters.cuh"

namespace hpc {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kMaxSteppingThreads = 640;

// Stops the compiler from keeping a pack's fp32 values from one pass to the next, which would
// take twice the registers.
template <class T>
__device__ __forceinline__ Pack<T> afresh(Pack<T>& pack) {
  if constexpr (Pack<T>::kPaired) {
    for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
  }
  return pack;
}

template <class T, int kPacks, bool kRagged>
__device__ __forceinline__ void add_residual(const RowShare<T, kPacks, kRagged>& share,
                                             const Rows& residual, Pack<T> (&x)[kPacks]) {
  // As many loads at once as there are registers for.
  constexpr int kBatch = kPacks == 8 ? 2 : kPacks;
  const T* source = share.part_of(residual, share.row);
#pragma unroll
  for (int first = 0; first < kPacks; first += kBatch) {
    Pack<T> addends[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) addends[i] = share.load(source, first + i);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      x[first + i] = Pack<T>::from([&](int j) { return x[first + i][j] + addends[i][j]; });
    }
  }
}

template <class T, int kPacks, bool kRagged>
__device__ __forceinline__ Moments measure_part(const RowShare<T, kPacks, kRagged>& share,
                                                RowReducer& reducer, Pack<T> (&x)[kPacks],
                                                bool centered) {
  const float count = share.count;
  if (!centered) {
    float halves[2] = {};
    share.for_each([&](int slot, int i) { halves[i % 2] += x[slot][i] * x[slot][i]; });
    return {count, 0, 0, reducer.within_part(Sums<1>{halves[0] + halves[1]}).values[0]};
  }
  const float pivot = find_pivot(share, reducer, [&](int slot) { return x[slot]; });
  float sum = 0, squares = 0;
  share.for_each_pack([&](int slot) {
    const Pack<T> pack = afresh(x[slot]);
    share.for_each_in(slot, [&](int i) {
      const float deviation = pack[i] - pivot;
      sum += deviation;
      squares += deviation * deviation;
    });
  });
  const Sums<2> sums = reducer.within_part(Sums<2>{sum, squares});
  return {count, pivot, sums.values[0], sums.values[1]};
}

// A kernel with few packs serves small inputs, where latency counts: it fetches the parameters
// along with the row. Only the one with the most steps through rows, which keeps the parameters of
// a wide row in L1.
template <class T, class W, int kPacks, bool kRagged, bool kSteps>
__global__ void __launch_bounds__(kSteps ? kMaxSteppingThreads : kMaxThreads, 1)
    norm_forward_kernel(const __grid_constant__ NormForwardParams params, RowMeeting meeting) {
  constexpr int kSize = kPackSize<T>;
  constexpr bool kFetchesEarly = kPacks * kSize * sizeof(W) <= 32;
  const RowTiling& tiling = params.sweep.tiling;
  RowShare<T, kPacks, kRagged> share(tiling);
  RowReducer reducer(tiling, meeting);
  struct Affine {
    Pack<W, kSize> weight, bias;
  };
  const auto fetch = [&](int slot) {
    const int64_t column = share.column(slot);
    return Affine{load_parameter<W, kSize, kRagged>(params.weight, column, tiling.width, 1.0f),
                  load_parameter<W, kSize, kRagged>(params.bias, column, tiling.width, -0.0f)};
  };
  await_prior_kernels();

  while (true) {
    Pack<T> x[kPacks];
    share.load(params.x, x);
    Affine early[kPacks];
    if constexpr (kFetchesEarly) share.for_each_pack([&](int slot) { early[slot] = fetch(slot); });
    if (params.residual.data) {
      add_residual(share, params.residual, x);
      if (!reducer.only_measures()) {
        T* total = share.part_of(params.total, tiling);
        share.for_each_pack([&](int slot) { share.store(total, slot, x[slot]); });
      }
    }
    const int64_t next_row = share.row + params.sweep.teams;
    const bool continues = kSteps && next_row < tiling.rows;
    if (continues) {
      share.prefetch(params.x, next_row);
      if (params.residual.data) share.prefetch(params.residual, next_row);
    }

    const Moments moments =
        reducer.whole_row(share, [&] { return measure_part(share, reducer, x, params.centered); });
    if (!reducer.only_measures()) {
      const Standardizer standardize(moments, params.per_column, params.eps);
      T* out = share.part_of(params.out, tiling);
      share.for_each_pack([&](int slot) {
        const Affine affine = kFetchesEarly ? early[slot] : fetch(slot);
        const Pack<T> pack = afresh(x[slot]);
        share.store(out, slot, Pack<T>::from([&](int i) {
                      return fmaf(standardize(pack[i]), affine.weight[i], affine.bias[i]);
                    }));
      });
    }
    if (!continues) return;
    share.move_to(next_row, tiling);
  }
}

}  // namespace

void norm_forward(const Context& context, const NormForwardParams& params) {
  const RowTiling& tiling = params.sweep.tiling;
  require(params.sweep.teams == tiling.teams() || (tiling.packs == 8 && tiling.block_rows() == 1),
          "a block for every row, or a kernel that steps through rows");
  dispatch_float(params.dtype, [&]<class T>() {
    dispatch_value<false, true>(params.fp32_parameters, [&]<bool kFp32>() {
      dispatch_value<2, 4, 8>(tiling.packs, [&]<int kPacks>() {
        dispatch_value<false, true>(tiling.ragged, [&]<bool kRagged>() {
          using W = std::conditional_t<kFp32, float, T>;
          dispatch_value<false, kPacks == 8>(
              params.sweep.teams < tiling.teams(), [&]<bool kSteps>() {
                launch_rows<norm_forward_kernel<T, W, kPacks, kRagged, kSteps>, Moments>(
                    context, tiling, params.sweep.teams, params.workspace, params);
              });
        });
      });
    });
  });
}

}  // namespace hpc
