// Poisson counts: by inversion for small rates, and by rejection for large ones.
#include "device/map.cuh"
#include "device/math.cuh"
#include "device/philox.cuh"
#include "random/distributions.h"

namespace hpc::sampling {
namespace {

constexpr float kLeastRejectionRate = 10.0f;
// An attempt fails less than one time in three, so all of these fail less than once in 10^30.
constexpr uint64_t kMostAttempts = 64;
// Attempts are numbered above the bits that an element's index can use.
constexpr int kAttemptShift = 48;

// Walks the distribution function. It is compared with 1 - u, as `above`, by subtracting the terms
// from P(count > 0), so that a tiny rate keeps its tiny chance of a count.
__device__ __forceinline__ float by_inversion(float rate, uint32_t word) {
  const float u = unit_interval(word);
  float term = expf(-rate), above = -expm1f(-rate), count = 0.0f;
  // Rounding leaves `above` a little off zero at the end, so the terms decide when the tail is
  // over.
  while (u <= above && term > 0x1p-33f) {
    count += 1.0f;
    term *= rate * fast_reciprocal(count);
    above -= term;
  }
  return count;
}

// log P(count), by Stirling's series and from count - rate: the textbook terms, each of the size of
// rate * log(rate), would cancel in fp32.
__device__ __forceinline__ float log_probability(float rate, float count, float excess) {
  if (count == 0.0f) return -rate;
  const float x = excess / rate, inverse = fast_reciprocal(count);
  const float deviance =
      fabsf(x) < 0.06f ? excess * x * polynomial(x, 1 / 2.0f, -1 / 6.0f, 1 / 12.0f, -1 / 20.0f)
                       : count * log1pf(x) - excess;
  const float series = inverse * polynomial(inverse * inverse, 1 / 12.0f, -1 / 360.0f, 1 / 1260.0f);
  return -deviance - 0.5f * __logf(count) - 0.9189385332f - series;
}

// Hoermann's transformed rejection with squeeze (PTRS, 1993).
__device__ __forceinline__ float by_rejection(float rate, const Philox& philox, uint64_t index) {
  const float b = 0.931f + 2.53f * sqrtf(rate), a = -0.059f + 0.02483f * b;
  const float hat_area = 1.1239f + 1.1328f * fast_reciprocal(b - 3.4f);
  const float squeeze = 0.9277f - 3.6224f * fast_reciprocal(b - 2.0f);
  const float whole = floorf(rate), fraction = rate - whole;
#pragma unroll 1
  for (uint64_t attempt = 1; attempt <= kMostAttempts; ++attempt) {
    const auto random = philox.block(index | attempt << kAttemptShift);
    const float u = static_cast<int32_t>(random.words[0]) * 0x1p-32f;
    const float v = unit_interval(random.words[1]);
    const float margin = 0.5f - fabsf(u), spread = fast_reciprocal(margin);
    const float steps = floorf((2.0f * a * spread + b) * u + fraction + 0.43f);
    const float count = whole + steps;
    if (margin >= 0.07f && v <= squeeze) return count;
    if (count < 0.0f || (margin < 0.013f && v > margin)) continue;
    const float height = v * hat_area * fast_reciprocal(a * spread * spread + b);
    if (__logf(height) <= log_probability(rate, count, steps - fraction)) return count;
  }
  return whole;
}

// Not inlined: a pack would hold eight copies.
__device__ __noinline__ float poisson_count(float rate, uint32_t word, Philox philox,
                                            uint64_t index) {
  if (!(rate >= 0.0f)) return NAN;
  if (rate < kLeastRejectionRate) return by_inversion(rate, word);
  return isinf(rate) ? rate : by_rejection(rate, philox, index);
}

template <class T>
struct Poisson {
  RandomStream stream;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t index, Pack<T, kSize> rates) const {
    const Philox philox = stream.open();
    const auto random = philox.words<kSize>(index);
    return {Pack<T, kSize>::from(
        [&](int i) { return poisson_count(rates[i], random.words[i], philox, index + i); })};
  }
};

}  // namespace

void poisson(const Context& context, const SampleParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_strided<T, T>(context, params.call, Poisson<T>{params.key});
  });
}

}  // namespace hpc::sampling
