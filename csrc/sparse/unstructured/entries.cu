// The products that treat each entry by itself. A lane finds one entry's place, and its team then
// visits its lanes' entries in turn.
#include <cmath>

#include "sparse/unstructured/access.cuh"

namespace hpc::sparse {
namespace {

struct Entry {
  int index, row, column;
  bool exists, is_valid;

  // For the whole block.
  __device__ explicit Entry(const Pattern& pattern)
      : index(blockIdx.x * kThreads + threadIdx.x), exists(index < pattern.entries) {
    __shared__ int end_rows[2];
    const int stored = exists ? __ldcs(address_of(pattern.columns, index)) : 0;
    const auto ends_before = [&](int entry) {
      return [&, entry](int row) { return index_at(pattern.starts, row + 1) <= entry; };
    };
    if (const int warp = threadIdx.x / kWarpSize; warp < 2) {
      const int entry = blockIdx.x * kThreads + warp * (kThreads - 1);
      end_rows[warp] = warp_partition_point(pattern.rows - 1, ends_before(entry));
    }
    __syncthreads();
    row = partition_point(end_rows[0], end_rows[1], ends_before(index));
    is_valid = is_below(stored, pattern.width);
    column = is_valid ? stored : 0;
  }
};

template <int kCount>
__device__ __forceinline__ void add_atomically(float* target, const float* values) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
#if __CUDA_ARCH__ >= 900
    if constexpr (kCount % 4 == 0) {
      if (i % 4 == 0) {
        atomicAdd(reinterpret_cast<float4*>(target + i),
                  {values[i], values[i + 1], values[i + 2], values[i + 3]});
      }
    } else
#endif
      atomicAdd(target + i, values[i]);
  }
}

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    scatter_kernel(const __grid_constant__ ScatterParams params) {
  const auto [width, pack, team, dtype] = params.rows;
  await_prior_kernels();
  const Entry entry(params.pattern);
  const T* values = static_cast<const T*>(params.values);
  const float own = entry.exists && entry.is_valid ? float(__ldcs(values + entry.index)) : NAN;
  const int member = threadIdx.x & (team - 1);
#pragma unroll 2
  for (int turn = 0; turn < team; ++turn) {
    const auto of_turn = [&](auto value) { return __shfl_sync(kFullWarp, value, turn, team); };
    const T* source = params.dense.row<T>(of_turn(entry.row));
    float* target = params.sums + int64_t{of_turn(entry.column)} * width;
    const float value = of_turn(own);
    if (entry.index - member + turn >= params.pattern.entries) continue;
#pragma unroll 1
    for (int column = member * kPack; column < width; column += team * kPack) {
      const auto factors = Pack<T, kPack>::load(source + column);
      float terms[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) terms[i] = value * factors[i];
      add_atomically<kPack>(target + column, terms);
    }
  }
}

template <class T, int kPack>
__global__ void __launch_bounds__(kThreads)
    sample_kernel(const __grid_constant__ SampledParams params) {
  constexpr int kBatch = 4;
  const auto [width, pack, team, dtype] = params.rows;
  await_prior_kernels();
  const Entry entry(params.pattern);
  const int member = threadIdx.x & (team - 1);
  float own = 0.0f;
#pragma unroll 1
  for (int first = 0; first < team; first += kBatch) {
    const T *lefts[kBatch], *rights[kBatch];
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      lefts[j] = params.left.row<T>(__shfl_sync(kFullWarp, entry.row, first + j, team));
      rights[j] = params.right.row<T>(__shfl_sync(kFullWarp, entry.column, first + j, team));
    }
    float sums[kBatch] = {};
#pragma unroll 1
    for (int column = member * kPack; column < width; column += team * kPack) {
      Pack<T, kPack> left[kBatch] = {}, right[kBatch] = {};
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
        if (j >= team) continue;
        left[j] = Pack<T, kPack>::load(lefts[j] + column);
        right[j] = Pack<T, kPack>::load(rights[j] + column);
      }
#pragma unroll
      for (int j = 0; j < kBatch; ++j) {
#pragma unroll
        for (int i = 0; i < kPack; ++i) sums[j] = fmaf(left[j][i], right[j][i], sums[j]);
      }
    }
#pragma unroll 1
    for (int distance = 1; distance < team; distance *= 2) {
#pragma unroll
      for (float& sum : sums) sum += __shfl_xor_sync(kFullWarp, sum, distance);
    }
#pragma unroll
    for (int j = 0; j < kBatch; ++j) own = member == first + j ? sums[j] : own;
  }
  if (entry.exists) static_cast<T*>(params.out)[entry.index] = T(entry.is_valid ? own : NAN);
}

LaunchShape thread_for_each_entry(const Pattern& pattern) {
  return {ceil_div(pattern.entries, kThreads), kThreads};
}

}  // namespace

void multiply_scattered(const Context& context, const ScatterParams& params) {
  dispatch_rows(params.rows, [&]<class T, int kPack>() {
    launch<scatter_kernel<T, kPack>>(context, thread_for_each_entry(params.pattern), params);
  });
}

void multiply_sampled(const Context& context, const SampledParams& params) {
  dispatch_rows(params.rows, [&]<class T, int kPack>() {
    launch<sample_kernel<T, kPack>>(context, thread_for_each_entry(params.pattern), params);
  });
}

}  // namespace hpc::sparse
