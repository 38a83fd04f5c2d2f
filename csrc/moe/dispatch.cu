// Passes over the rows of sorted slots. Each moves whole packs where the width allows it.
#include "core/launch.cuh"
#include "device/activation.cuh"
#include "device/row_reducer.cuh"
#include "moe/dispatch.h"

namespace hpc {
namespace {

constexpr int kThreads = 128;
constexpr int kSlotsInFlight = 8;
constexpr int kClearingBlocks = 1024;

// Calls `body<T, kSize>()`. Every matrix starts on a 16-byte boundary.
template <class Body>
void dispatch_packs(const RowMatrix& matrix, Body body) {
  dispatch_float(matrix.dtype, [&]<class T>() {
    if (matrix.width % kPackSize<T> == 0) return body.template operator()<T, kPackSize<T>>();
    body.template operator()<T, 1>();
  });
}

__device__ __forceinline__ int64_t thread_index() {
  return int64_t{blockIdx.x} * kThreads + threadIdx.x;
}

__device__ __forceinline__ float weight_of(const SlotWeights& weights, int slot) {
  if (!weights.data) return 1.0f;
  if (weights.dtype == DType::kFp32) return static_cast<const float*>(weights.data)[slot];
  const uint16_t bits = static_cast<const uint16_t*>(weights.data)[slot];
  return weights.dtype == DType::kBf16 ? unpack_pair<bf16>(bits).x : unpack_pair<fp16>(bits).x;
}

__device__ __forceinline__ void store_as(DType dtype, void* values, int index, float value) {
  if (dtype == DType::kBf16) static_cast<bf16*>(values)[index] = static_cast<bf16>(value);
  if (dtype == DType::kFp16) static_cast<fp16*>(values)[index] = static_cast<fp16>(value);
  if (dtype == DType::kFp32) static_cast<float*>(values)[index] = value;
}

// A thread's pack of a matrix with one row for each token.
template <int kSize>
struct TokenPack {
  int64_t offset, first_slot;
  int column;

  __device__ __forceinline__ TokenPack(const ExpertOrder& order, int width)
      : offset(thread_index() * kSize),
        first_slot(offset / width * order.k),
        column(offset % width) {}

  // Calls `visit(first, rows)` for each few of the token's slots. Those past its last have no row.
  template <class Visit>
  __device__ __forceinline__ void visit_slots(const ExpertOrder& order, Visit visit) const {
    const int end = first_slot + order.k;
#pragma unroll 1
    for (int first = first_slot; first < end; first += kSlotsInFlight) {
      int rows[kSlotsInFlight];
#pragma unroll
      for (int i = 0; i < kSlotsInFlight; ++i)
        rows[i] = first + i < end ? order.rows()[first + i] : -1;
      visit(first, rows);
    }
  }

  static LaunchShape grid(const ExpertOrder& order, int width) {
    return {ceil_div(int64_t{order.slots / order.k} * (width / kSize), kThreads), kThreads};
  }
};

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) spread_kernel(const SpreadParams params) {
  const auto& [order, by_token, by_row] = params;
  const TokenPack<kSize> own(order, by_row.width);
  await_prior_kernels();
  if (own.first_slot >= order.slots) return;
  const auto pack = Pack<T, kSize>::load(static_cast<const T*>(by_token) + own.offset);
  T* column = static_cast<T*>(params.by_row.data) + own.column;
  own.visit_slots(params.order, [&](int, const auto& rows) {
#pragma unroll
    for (const int64_t row : rows) {
      if (row >= 0) pack.store(column + row * params.by_row.width);
    }
  });
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) combine_kernel(const CombineParams params) {
  const auto& [order, by_row, weights, by_token] = params;
  const TokenPack<kSize> own(order, by_row.width);
  await_prior_kernels();
  if (own.first_slot >= order.slots) return;
  const T* column = static_cast<const T*>(by_row.data) + own.column;
  float sums[kSize] = {};
  own.visit_slots(order, [&](int first, const auto& rows) {
    float factors[kSlotsInFlight];
    Pack<T, kSize> packs[kSlotsInFlight] = {};
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      if (rows[i] >= 0)
        packs[i] = Pack<T, kSize>::load(column + int64_t{rows[i]} * params.by_row.width);
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
      factors[i] = rows[i] >= 0 ? weight_of(params.weights, first + i) : 0.0f;
    }
#pragma unroll
    for (int i = 0; i < kSlotsInFlight; ++i) {
#pragma unroll
      for (int j = 0; j < kSize; ++j) sums[j] = fmaf(factors[i], packs[i][j], sums[j]);
    }
  });
  Pack<T, kSize>::from([&](int j) {
    return sums[j];
  }).store(static_cast<T*>(by_token) + own.offset);
}

template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) clear_kernel(const ClearParams params) {
  const auto& [order, by_row] = params;
  await_prior_kernels();
  const int64_t start = int64_t{order.ends()[order.experts - 1]} * by_row.width;
  const int64_t end = int64_t{order.slots} * by_row.width;
  for (int64_t i = start + thread_index() * kSize; i < end;
       i += kClearingBlocks * kThreads * kSize) {
    Pack<T, kSize>{}.store(static_cast<T*>(by_row.data) + i);
  }
}

// One warp takes one slot.
template <class T, int kSize>
__global__ void __launch_bounds__(kThreads) gate_gradient_kernel(const GateGradientParams params) {
  using Values = Pack<T, kSize>;
  constexpr Activation kSilu = Activation::kSilu;
  const int slot = thread_index() / kWarpSize, lane = threadIdx.x % kWarpSize;
  await_prior_kernels();
  if (slot >= params.order.slots) return;
  const int64_t row = params.order.rows()[slot];
  const int width = params.inner.width;
  const float weight = weight_of(params.weights, slot);
  Sums<1> grad_weight{};
  for (int column = lane * kSize; row >= 0 && column < width; column += kWarpSize * kSize) {
    T* inner = static_cast<T*>(params.inner.data) + row * width + column;
    const T* gates = static_cast<const T*>(params.gate_up) + 2 * row * width + column;
    T* grad_gates = static_cast<T*>(params.grad_gate_up) + 2 * row * width + column;
    const Values grad = Values::load(inner), gate = Values::load(gates);
    const Values up = Values::load(gates + width);
    const auto active = [&](int i) { return activate<kSilu, T>(gate[i]); };
    Values::from([&](int i) {
      return activation_gradient<kSilu, T>(gate[i], weight * grad[i] * up[i]);
    }).store(grad_gates);
    Values::from([&](int i) { return weight * grad[i] * active(i); }).store(grad_gates + width);
    Values::from([&](int i) { return weight * (active(i) * up[i]); }).store(inner);
#pragma unroll
    for (int i = 0; i < kSize; ++i) grad_weight.values[0] += grad[i] * (active(i) * up[i]);
  }
  const float total = merge_lanes(grad_weight).values[0];
  if (lane == 0 && params.grad_weights) {
    store_as(params.weights.dtype, params.grad_weights, slot, total);
  }
}

}  // namespace

void moe_spread(const Context& context, const SpreadParams& params) {
  dispatch_packs(params.by_row, [&]<class T, int kSize>() {
    const LaunchShape grid = TokenPack<kSize>::grid(params.order, params.by_row.width);
    launch<spread_kernel<T, kSize>>(context, grid, params);
  });
}

void moe_combine(const Context& context, const CombineParams& params) {
  dispatch_packs(params.by_row, [&]<class T, int kSize>() {
    const LaunchShape grid = TokenPack<kSize>::grid(params.order, params.by_row.width);
    launch<combine_kernel<T, kSize>>(context, grid, params);
  });
}

void moe_clear(const Context& context, const ClearParams& params) {
  dispatch_packs(params.by_row, [&]<class T, int kSize>() {
    launch<clear_kernel<T, kSize>>(context, {kClearingBlocks, kThreads}, params);
  });
}

void moe_gate_gradient(const Context& context, const GateGradientParams& params) {
  dispatch_packs(params.inner, [&]<class T, int kSize>() {
    const int blocks = ceil_div(params.order.slots, kThreads / kWarpSize);
    launch<gate_gradient_kernel<T, kSize>>(context, {blocks, kThreads}, params);
  });
}

}  // namespace hpc
