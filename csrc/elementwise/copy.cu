#include "elementwise/launch_map.cuh"
#include "elementwise/maps.h"

namespace hpc::elementwise {
namespace {

template <class T>
struct Fill {
  float value;

  template <int kSize>
  __device__ __forceinline__ Packs<T, kSize> apply(int64_t) const {
    return {Pack<T, kSize>::from([&](int) { return value; })};
  }
};

template <class To, class From>
struct Cast {
  template <int kSize>
  __device__ __forceinline__ Packs<To, kSize> apply(int64_t, Pack<From, kSize> x) const {
    if constexpr (std::is_same_v<To, From>) {
      return {x};
    } else {
      return {Pack<To, kSize>::from([&](int i) { return x[i]; })};
    }
  }
};

}  // namespace

void fill(const Context& context, const FillParams& params) {
  dispatch_float(params.call.plan->dtypes[0],
                 [&]<class T>() { launch_map<T>(context, params.call, Fill<T>{params.value}); });
}

void cast(const Context& context, const CastParams& params) {
  dispatch_float(params.call.plan->dtypes[0], [&]<class To>() {
    dispatch_float(params.call.plan->dtypes[1], [&]<class From>() {
      launch_map<To, From>(context, params.call, Cast<To, From>{});
    });
  });
}

}  // namespace hpc::elementwise
