// Runs an operation over any dimension. A block's threads lie side by side across the columns, so
// that loads coalesce, and walk down them in batches. Finishing walks back up: the last batch is
// still in registers, and those just before it are the likeliest to be in a cache.
#pragma once

#include "probability/layout.h"
#include "probability/operation.cuh"

namespace hpc::probability {

template <class Operation, int kVector>
class ColumnKernel {
  using First = typename Operation::First;
  using Statistic = typename Operation::Statistic;
  // Two wide inputs would not fit in the registers.
  static constexpr int kBatch =
      Operation::kHasSecond && kVector > 1 ? kColumnBatch / 2 : kColumnBatch;

 public:
  __device__ __forceinline__ ColumnKernel(const Operation& operation, const ColumnTiling& tiling,
                                          Statistic* partials)
      : operation_(operation), tiling_(tiling), partials_(partials) {
    const unsigned parts = tiling.parts, across = tiling.across;
    part_ = blockIdx.x % parts;
    depth_ = threadIdx.x / across;
    sample_ = (int64_t{blockIdx.x / parts} * across + threadIdx.x % across) * kVector;
    outer_ = sample_ / tiling.inner;
    column_ = sample_ - outer_ * tiling.inner;
    start_ = part_ * tiling.span + depth_;
    const int64_t end = min((part_ + 1) * tiling.span, tiling.length);
    count_ = is_live() ? (end - start_ + tiling.down - 1) >> (__ffs(tiling.down) - 1) : 0;
  }

  __device__ __forceinline__ void measure() {
    start_statistics();
    for (int64_t batch = 0; batch < count_; batch += kBatch) {
      load(batch);
      branch_on(operation_.variant(), [&]<bool kVariant>() {
#pragma unroll
        for (int v = 0; v < kVector; ++v) {
          const auto largest = [&] {
            float most = -INFINITY;
            for_each_in(batch,
                        [&](int slot, int64_t) { most = fmaxf(most, inputs_[slot].first[v]); });
            return most;
          };
          const Statistic own = measure_batch<kVariant>(operation_, largest, [&](auto visit) {
            for_each_in(batch, [&](int slot, int64_t index) {
              visit(inputs_[slot].first[v], inputs_[slot].second[v], static_cast<int>(index));
            });
          });
          statistics_[v] = Statistic::merge(statistics_[v], own);
        }
      });
    }
    merge_down();
  }

  // Takes the place of `measure` in the second of two launches.
  __device__ __forceinline__ void merge_partials() {
    start_statistics();
    if (is_live()) {
#pragma unroll 2
      for (int part = depth_; part < tiling_.parts; part += tiling_.down) {
#pragma unroll
        for (int v = 0; v < kVector; ++v) {
          statistics_[v] = Statistic::merge(statistics_[v], partial(v, part));
        }
      }
    }
    merge_down();
  }

  __device__ __forceinline__ void report() {
    if (depth_ != 0 || !is_live()) return;
    if (tiling_.parts > 1) {
#pragma unroll
      for (int v = 0; v < kVector; ++v) partial(v, part_) = statistics_[v];
    } else if constexpr (!Operation::kFinishes) {
      const First* values = operation_.first.template row<First>(outer_) + column_;
      typename Operation::Label labels[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        labels[v] = operation_.label(sample_ + v, values + v, tiling_.inner);
      }
#pragma unroll
      for (int v = 0; v < kVector; ++v) operation_.record(labels[v], statistics_[v], sample_ + v);
    }
  }

  __device__ __forceinline__ void finish(bool holds_last_batch) {
    using Out = typename Operation::Out;
    if (count_ == 0) return;
    int64_t batch = (count_ - 1) & -kBatch;
    if (!holds_last_batch) load(batch);
    typename Operation::Finisher finishers[kVector];
#pragma unroll
    for (int v = 0; v < kVector; ++v)
      finishers[v] = operation_.finisher(statistics_[v], sample_ + v);
    Out* out =
        static_cast<Out*>(operation_.out) + outer_ * tiling_.length * tiling_.inner + column_;
    while (true) {
      branch_on(operation_.variant(), [&]<bool kVariant>() {
        for_each_in(batch, [&](int slot, int64_t index) {
          Pack<Out, kVector>::from([&](int v) {
            return operation_.template finish<kVariant>(finishers[v], inputs_[slot].first[v],
                                                        inputs_[slot].second[v],
                                                        static_cast<int>(index));
          }).store(out + index * tiling_.inner);
        });
      });
      if (batch == 0) return;
      batch -= kBatch;
      load(batch);
    }
  }

 private:
  __device__ __forceinline__ bool is_live() const { return outer_ < tiling_.outer; }

  __device__ __forceinline__ Statistic& partial(int v, int part) const {
    return partials_[(sample_ + v) * tiling_.parts + part];
  }

  __device__ __forceinline__ void start_statistics() {
#pragma unroll
    for (Statistic& statistic : statistics_) statistic = Statistic::identity();
  }

  // Calls `visit(slot, index)` for this thread's elements from number `batch` on.
  template <class Visit>
  __device__ __forceinline__ void for_each_in(int64_t batch, Visit visit) const {
    const int held = static_cast<int>(min(count_ - batch, int64_t{kBatch}));
    const int64_t index = start_ + batch * tiling_.down;
#pragma unroll
    for (int slot = 0; slot < kBatch; ++slot) {
      if (slot < held) visit(slot, index + slot * tiling_.down);
    }
  }

  template <class T>
  __device__ __forceinline__ void load(const Rows& tensor, int64_t index, Pack<T, kVector>& pack) {
    pack = Pack<T, kVector>::load(tensor.row<T>(outer_) + column_ + index * tiling_.inner);
  }

  __device__ __forceinline__ void load(int64_t batch) {
    for_each_in(batch, [&](int slot, int64_t index) {
      load(operation_.first, index, inputs_[slot].first);
      if constexpr (Operation::kHasSecond) {
        if (operation_.second.data) load(operation_.second, index, inputs_[slot].second);
      }
    });
  }

  // Gives each thread the merge over all those in its columns.
  __device__ __forceinline__ void merge_down() {
    if (tiling_.down == 1) return;
    __shared__ Statistic shared[kVector][kMaxColumnThreads];
#pragma unroll 1
    for (int half = blockDim.x; half >= tiling_.across; half /= 2) {
      if (threadIdx.x < half) {
#pragma unroll
        for (int v = 0; v < kVector; ++v) {
          if (half < blockDim.x) {
            statistics_[v] = Statistic::merge(statistics_[v], shared[v][threadIdx.x + half]);
          }
          shared[v][threadIdx.x] = statistics_[v];
        }
      }
      __syncthreads();
    }
#pragma unroll
    for (int v = 0; v < kVector; ++v)
      statistics_[v] = shared[v][threadIdx.x & (tiling_.across - 1)];
  }

  const Operation& operation_;
  const ColumnTiling& tiling_;
  Statistic* partials_;  // [samples, parts]
  int part_, depth_;
  int64_t sample_, outer_, column_;
  int64_t start_, count_;  // This thread's elements of a column lie `down` apart.
  Inputs<Operation, kVector> inputs_[kBatch] = {};
  Statistic statistics_[kVector];
};

template <class Operation, int kVector>
__global__ void __launch_bounds__(kMaxColumnThreads)
    column_kernel(const __grid_constant__ Operation operation,
                  const __grid_constant__ ColumnTiling tiling,
                  typename Operation::Statistic* partials, bool measured) {
  ColumnKernel<Operation, kVector> kernel(operation, tiling, partials);
  await_prior_kernels();
  if constexpr (!kMeasures<Operation>) {
    kernel.finish(false);
  } else if constexpr (!Operation::kFinishes) {
    kernel.measure();
    kernel.report();
  } else {
    if (measured) {
      kernel.merge_partials();
    } else {
      kernel.measure();
      if (tiling.parts > 1) return kernel.report();
    }
    kernel.finish(!measured);
  }
}

template <class Operation>
void run_on_columns(const Context& context, const Operation& operation, const ColumnTiling& tiling,
                    void* workspace) {
  auto* partials = static_cast<typename Operation::Statistic*>(workspace);
  const int64_t teams = ceil_div(tiling.outer * tiling.inner / tiling.vector, tiling.across);
  const LaunchShape shape{teams * tiling.parts, tiling.across * tiling.down};
  dispatch_value<1, kColumnVector>(tiling.vector, [&]<int kVector>() {
    constexpr auto kKernel = column_kernel<Operation, kVector>;
    launch<kKernel>(context, shape, operation, tiling, partials, false);
    if (kMeasures<Operation> && Operation::kFinishes && tiling.parts > 1) {
      launch<kKernel>(context, shape, operation, tiling, partials, true);
    }
  });
}

}  // namespace hpc::probability
