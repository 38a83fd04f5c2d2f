// Top-k for a small k and many slices: one thread each, inserting into a sorted list in registers.
// Neighbouring threads take neighbouring slices, so reads along an outer dimension coalesce.
#include <bit>

#include "core/launch.cuh"
#include "core/rows.h"
#include "selection/level.cuh"

namespace hpc {
namespace {

constexpr int kThreads = 128;
constexpr int kBatch = 8;

template <int kCapacity>
struct Leaders {
  uint32_t keys[kCapacity] = {};
  uint32_t indices[kCapacity] = {};

  // A key passes only lesser ones, so the earlier of equals stays ahead.
  __device__ __forceinline__ void insert(uint32_t key, uint32_t index) {
#pragma unroll
    for (int rank = kCapacity - 1; rank > 0; --rank) {
      if (key > keys[rank]) indices[rank] = key > keys[rank - 1] ? indices[rank - 1] : index;
      keys[rank] = max(keys[rank], min(key, keys[rank - 1]));
    }
    if (key > keys[0]) indices[0] = index;
    keys[0] = max(keys[0], key);
  }
};

template <class T, int kCapacity>
__global__ void __launch_bounds__(kThreads)
    topk_thread_kernel(const __grid_constant__ TopK problem) {
  const int64_t number = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const Slice<T> slice(problem, number);
  const Level<T> input = input_level(problem, slice);
  await_prior_kernels();
  if (number >= problem.slices.count) return;

  Leaders<kCapacity> leaders;
#pragma unroll 1
  for (int64_t first = input.index_at(0); first < problem.slices.width; first += kBatch) {
    uint32_t keys[kBatch];
    input.load(first, keys);
#pragma unroll
    for (int i = 0; i < kBatch; ++i) leaders.insert(keys[i], static_cast<uint32_t>(first) + i);
  }
  // All the reads come first: the compiler cannot move one ahead of a write.
  T values[kCapacity];
#pragma unroll
  for (int rank = 0; rank < kCapacity; ++rank) values[rank] = slice.value(leaders.indices[rank]);
#pragma unroll
  for (int rank = 0; rank < kCapacity; ++rank) {
    if (rank < problem.k) slice.write(rank, leaders.indices[rank], values[rank]);
  }
}

}  // namespace

void topk_thread(const Context& context, const TopK& problem) {
  const int capacity = std::bit_ceil<unsigned>(problem.k);
  dispatch_float(problem.dtype, [&]<class T>() {
    dispatch_value<1, 2, 4, 8>(capacity, [&]<int kCapacity>() {
      launch<topk_thread_kernel<T, kCapacity>>(
          context, {ceil_div(problem.slices.count, kThreads), kThreads}, problem);
    });
  });
}

}  // namespace hpc
