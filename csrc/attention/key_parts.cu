#include "attention/key_parts.h"
#include "core/launch.cuh"
#include "core/rows.h"
#include "device/pack.cuh"

namespace hpc::attention {
namespace {

constexpr int kThreads = 256;

// A thread for each pack. A row has those of k, and then those of v.
template <class T>
__global__ void __launch_bounds__(kThreads)
    sum_key_parts_kernel(const __grid_constant__ KeyPartsParams params, int blocks_per_head) {
  const int plane = blockIdx.x / blocks_per_head, batch = plane / params.heads;
  const int head = plane % params.heads, width = params.k.depth + params.v.depth;
  const int64_t place =
      (int64_t{blockIdx.x % blocks_per_head} * kThreads + threadIdx.x) * kPackSize<T>;
  const int key = place / width, both = place % width;
  const PartedHeads& own = both < params.k.depth ? params.k : params.v;
  const int column = both < params.k.depth ? both : both - params.k.depth;
  await_prior_kernels();
  if (key >= params.keys) return;
  const T* first = own.parts.row<T>(batch, head * params.parts, key) + column;
  float sums[kPackSize<T>] = {};
#pragma unroll 4
  for (int part = 0; part < params.parts; ++part) {
    const auto pack = Pack<T>::load(first + part * own.parts.head_stride);
#pragma unroll
    for (int i = 0; i < kPackSize<T>; ++i) sums[i] += pack[i];
  }
  Pack<T>::from([&](int i) { return sums[i]; }).store(own.whole.row<T>(batch, head, key) + column);
}

}  // namespace

void sum_key_parts(const Context& context, const KeyPartsParams& params) {
  dispatch_float(params.dtype, [&]<class T>() {
    const int64_t values = int64_t{params.keys} * (params.k.depth + params.v.depth);
    const int blocks = ceil_div(values, kThreads * kPackSize<T>);
    launch<sum_key_parts_kernel<T>>(
        context, {int64_t{params.batch} * params.heads * blocks, kThreads}, params, blocks);
  });
}

}  // namespace hpc::attention
