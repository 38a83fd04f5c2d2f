#include "device/map.cuh"
#include "device/philox.cuh"
#include "elementwise/maps.h"

namespace hpc::elementwise {
namespace {

// The mask is a function of the key and the flat index, so backward is this functor again.
template <class T>
struct Dropout {
  RandomStream stream;
  uint32_t threshold;
  float scale;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t index, Pack<T, kSize> x) const {
    const auto random = stream.open().words<kSize>(index);
    // A product rather than a choice: as in torch, a dropped NaN or inf is NaN.
    return {Pack<T, kSize>::from(
        [&](int i) { return x[i] * (random.words[i] < threshold ? 0.0f : scale); })};
  }
};

}  // namespace

void dropout(const Context& context, const DropoutParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class T>() {
    launch_strided<T, T>(context, params.call,
                         Dropout<T>{params.key, params.threshold, params.scale});
  });
}

}  // namespace hpc::elementwise
