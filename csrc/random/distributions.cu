// Distributions that take one random word for each element.
#include "device/map.cuh"
#include "device/math.cuh"
#include "device/philox.cuh"
#include "random/distributions.h"

namespace hpc::sampling {
namespace {

struct Bits {
  RandomStream stream;

  template <int kSize>
  __device__ __forceinline__ Packs<uint32_t, kSize> apply(int64_t index) const {
    return {bits_as<Pack<uint32_t, kSize>>(stream.open().words<kSize>(index))};
  }
};

template <class T>
struct Uniform {
  RandomStream stream;
  float low, high;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t index) const {
    const auto random = stream.open().words<kSize>(index);
    const auto rounded = Pack<T, kSize>::from(
        [&](int i) { return fmaf(unit_interval(random.words[i]), high - low, low); });
    // What rounds up to the open end goes to the closed one, which rounding gives only half a
    // share.
    return {Pack<T, kSize>::from([&](int i) { return rounded[i] < high ? rounded[i] : low; })};
  }
};

__device__ __forceinline__ float fast_sqrt(float x) {
  float y;
  asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

__device__ __forceinline__ float fast_log2(float x) {
  float y;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// The Box-Muller transform, on the special function unit: four instructions there for each pair.
__device__ __forceinline__ float2 standard_normals(uint32_t first, uint32_t second) {
  // The approximate logarithm may come out just above zero for an argument just below one.
  const float radius = fast_sqrt(fabsf(fast_log2(unit_interval(first))) * (2.0f / kLog2E));
  const float angle = static_cast<int32_t>(second) * (3.14159265358979f * 0x1p-31f);
  return {radius * __cosf(angle), radius * __sinf(angle)};
}

template <class T, bool kExponential>
struct Normal {
  RandomStream stream;
  float mean, deviation;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t index) const {
    const auto random = stream.open().words<kSize>(index);
    float2 pairs[kSize / 2];
#pragma unroll
    for (int i = 0; i < kSize / 2; ++i) {
      pairs[i] = standard_normals(random.words[2 * i], random.words[2 * i + 1]);
    }
    return {Pack<T, kSize>::from([&](int i) {
      const float value = fmaf(i % 2 ? pairs[i / 2].y : pairs[i / 2].x, deviation, mean);
      return kExponential ? __expf(value) : value;
    })};
  }
};

template <bool kExponential>
void launch_normal(const Context& context, const DistributionParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_strided<T>(context, params.call,
                      Normal<T, kExponential>{params.key, params.first, params.second});
  });
}

}  // namespace

void bits(const Context& context, const SampleParams& params) {
  launch_strided<uint32_t>(context, params.call, Bits{params.key});
}

void uniform(const Context& context, const DistributionParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_strided<T>(context, params.call, Uniform<T>{params.key, params.first, params.second});
  });
}

void normal(const Context& context, const DistributionParams& params) {
  launch_normal<false>(context, params);
}

void log_normal(const Context& context, const DistributionParams& params) {
  launch_normal<true>(context, params);
}

}  // namespace hpc::sampling
