#include <cutlass/fast_math.h>

#include <cstdlib>

#include "conv/repack.h"
#include "core/launch.cuh"
#include "device/column_sum.cuh"

namespace hpc::conv {
namespace {

constexpr int kRepackThreads = 256;

// Deals out the dense array in runs along its last axis. Neighbouring threads get runs that are
// close in torch's tensor, since that side is read or written an element at a time.
class Runs {
 public:
  struct Run {
    int64_t dense, strided;
    int length;  // Without padding. It may be negative.
  };

  Runs(const Axes& axes, int run) : step_(axes.at[kAxes - 1].stride) {
    Level levels[kAxes];
    int64_t dense = 1;
    for (int i = kAxes - 1; i >= 0; --i) {
      const Axis& axis = axes.at[i];
      const int unit = i == kAxes - 1 ? run : 1;
      levels[i] = {axis.padded / unit, axis.size, unit, dense * unit, axis.stride * unit};
      dense *= axis.padded;
    }
    require(dense / run < INT32_MAX, "fewer than 2^31 runs");
    count_ = dense / run;
    std::stable_sort(levels, levels + kAxes, [](const Level& a, const Level& b) {
      return std::abs(a.strided) < std::abs(b.strided);
    });
    std::copy(levels, levels + kAxes, levels_);
  }

  __host__ __device__ unsigned count() const { return count_; }
  __device__ __forceinline__ int64_t step() const { return step_; }

  template <int kRun>
  __device__ __forceinline__ Run at(int index) const {
    Run run{0, 0, kRun};
#pragma unroll
    for (const Level& level : levels_) {
      int place;
      index = level.places.divmod(place, index);
      run.dense += place * level.dense;
      run.strided += place * level.strided;
      const int left = level.size - place * level.unit;
      if (level.unit > 1 || left <= 0) run.length = min(run.length, left);
    }
    return run;
  }

 private:
  struct Level {
    cutlass::FastDivmod places;
    int size, unit;
    int64_t dense, strided;
  };

  Level levels_[kAxes];
  int64_t step_;
  unsigned count_;
};

// T stands for any type of its size.
template <class T, int kRun>
__global__ void __launch_bounds__(kRepackThreads)
    repack_kernel(const T* source, T* target, const __grid_constant__ Runs runs) {
  const unsigned index = blockIdx.x * kRepackThreads + threadIdx.x;
  const Runs::Run run = runs.at<kRun>(index);
  await_prior_kernels();
  if (index >= runs.count()) return;
  T values[kRun];
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    values[i] = i < run.length ? source[run.strided + i * runs.step()] : T{};
  }
  if constexpr (kRun == 1) {
    target[run.dense] = values[0];
  } else {
    const auto word = [&](int i) -> uint32_t {
      return sizeof(T) == 4 ? values[i] : values[2 * i % kRun] | values[(2 * i + 1) % kRun] << 16;
    };
    *reinterpret_cast<uint4*>(target + run.dense) = {word(0), word(1), word(2), word(3)};
  }
}

template <class T>
void repack_as(const Context& context, const RepackParams& params) {
  const Axes& axes = params.repack.axes;
  const int run = axes.at[kAxes - 1].padded % kPackSize<T> ? 1 : kPackSize<T>;
  const Runs runs(axes, run);
  dispatch_value<1, kPackSize<T>>(run, [&]<int kRun>() {
    launch<repack_kernel<T, kRun>>(
        context, {ceil_div<int64_t>(runs.count(), kRepackThreads), kRepackThreads},
        static_cast<const T*>(params.source) + params.repack.offset, static_cast<T*>(params.target),
        runs);
  });
}

// The runs for the bias follow the weight's.
template <int kRun>
__global__ void __launch_bounds__(ColumnAdder<kRun>::kThreads)
    sum_partials_kernel(const __grid_constant__ SumPartialsParams params,
                        const __grid_constant__ Runs runs, int log_lanes) {
  const PartialSum& sum = params.sum;
  const int lanes = 1 << log_lanes;
  const unsigned index = (blockIdx.x << log_lanes) + (threadIdx.x & (lanes - 1));
  const bool is_bias = index >= runs.count();
  Runs::Run run = runs.at<kRun>(index);
  if (is_bias) {
    const int first = (index - runs.count()) * kRun;
    run = {sum.elements + first, first, params.bias && first < sum.bias_elements ? kRun : 0};
  }
  await_prior_kernels();

  const auto total =
      ColumnAdder<kRun>::sum(params.partials + run.dense, run.length > 0 ? sum.parts : 0,
                             int64_t{sum.elements} + sum.bias_elements, log_lanes);
  if (threadIdx.x >= lanes) return;
  const int64_t step = is_bias ? 1 : runs.step();
  with_typed(is_bias ? params.bias : params.out, sum.dtype, [&]<class T>(T* out) {
    using Values = Pack<T, kRun>;
    out += run.strided;
    if (run.length == kRun && step == 1 && reinterpret_cast<uintptr_t>(out) % sizeof(Values) == 0) {
      return Values::from([&](int i) { return total[i]; }).store(out);
    }
#pragma unroll
    for (int i = 0; i < kRun; ++i) {
      if (i < run.length) out[i * step] = static_cast<T>(total[i]);
    }
  });
}

}  // namespace

void repack(const Context& context, const RepackParams& params) {
  params.repack.itemsize == 2 ? repack_as<uint16_t>(context, params)
                              : repack_as<uint32_t>(context, params);
}

void sum_partials(const Context& context, const SumPartialsParams& params) {
  const PartialSum& sum = params.sum;
  const int run = (sum.axes.at[kAxes - 1].padded | sum.bias_elements) % 4 ? 1 : 4;
  const Runs runs(sum.axes, run);
  dispatch_value<1, 4>(run, [&]<int kRun>() {
    using Adder = ColumnAdder<kRun>;
    const int log_lanes = Adder::log_lanes_for(sum.parts);
    const int64_t count = int64_t{runs.count()} + sum.bias_elements / kRun;
    launch<sum_partials_kernel<kRun>>(context, {ceil_div(count, 1 << log_lanes), Adder::kThreads},
                                      params, runs, log_lanes);
  });
}

}  // namespace hpc::conv
