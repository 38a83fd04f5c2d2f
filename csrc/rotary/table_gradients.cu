// A thread sums the gradients of one entry of both tables over the heads, in a fixed order.
#include "core/launch.cuh"
#include "rotary/channels.cuh"

namespace hpc {
namespace {

constexpr int kThreads = 128;

template <class T, class Table>
__global__ __launch_bounds__(kThreads) void rope_table_gradients_kernel(
    const RopeTableGradientParams params, int64_t entries) {
  const RopeLayout& layout = params.layout;
  const int64_t entry = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  await_prior_kernels();
  if (entry >= entries) return;
  const int64_t row = entry / layout.rotated;
  const int channel = entry % layout.rotated, position = row % layout.length;
  const int first = row / layout.length, end = layout.cos.batch ? first + 1 : layout.batch;
  const Partner partner = partner_of(channel, layout.rotated, layout.interleaved);

  float cos_sum = 0, sin_sum = 0;
  const auto add = [&](const void* inputs, const void* grads, const HeadsLayout& own, int batch) {
    const T* x = static_cast<const T*>(inputs) + row_offset(own.input, batch, 0, position);
    const T* grad = static_cast<const T*>(grads) + row_offset(own.second, batch, 0, position);
    float cos_part = 0, sin_part = 0;
#pragma unroll 8
    for (int head = 0; head < own.count; ++head, x += own.input.head, grad += own.second.head) {
      const float weight = static_cast<float>(grad[channel * own.second.channel]);
      cos_part += weight * static_cast<float>(x[channel * own.input.channel]);
      sin_part += weight * static_cast<float>(x[partner.channel * own.input.channel]);
    }
    cos_sum += cos_part;
    sin_sum += sin_part;
  };
  for (int batch = first; batch < end; ++batch) {
    add(params.q, params.q_grad, layout.q, batch);
    add(params.k, params.k_grad, layout.k, batch);
  }
  static_cast<Table*>(params.cos_grad)[entry] = static_cast<Table>(cos_sum);
  static_cast<Table*>(params.sin_grad)[entry] = static_cast<Table>(partner.sign * sin_sum);
}

}  // namespace

void rope_table_gradients(const Context& context, const RopeTableGradientParams& params) {
  const RopeLayout& layout = params.layout;
  const int64_t samples = layout.cos.batch ? layout.batch : 1;
  const int64_t entries = samples * layout.length * layout.rotated;
  dispatch_rope_dtypes(layout, [&]<class T, class Table>() {
    const LaunchShape shape{(entries + kThreads - 1) / kThreads, kThreads};
    launch<rope_table_gradients_kernel<T, Table>>(context, shape, params, entries);
  });
}

}  // namespace hpc
