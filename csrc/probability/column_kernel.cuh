// Runs an operation over any dimension. A block's threads lie side by side across the columns, so
// that loads coalesce, and walk down them in batches. Finishing walks back up: the last batch is
// still in registers, and those just before it are the likeliest to be in a cache.
#pragma once

#include "probability/access.cuh"
#include "probability/layout.h"
#include "probability/operation.cuh"

namespace hpc::probability {

template <class Operation, int kVector>
class ColumnKernel {
  using First = typename Operation::First;
  using Statistic = typename Operation::Statistic;
  using Slot = Inputs<Operation, kVector>;
  static constexpr int kBatch = (kVector == 1 ? 16 : 8) / (Operation::kHasSecond ? 2 : 1);

 public:
  __device__ __forceinline__ ColumnKernel(const Operation& operation, const ColumnTiling& tiling,
                                          Statistic* partials)
      : operation_(operation), tiling_(tiling), partials_(partials) {
    const unsigned parts = tiling.parts, across = tiling.across;
    const unsigned team = parts == 1 ? blockIdx.x : blockIdx.x / parts;
    part_ = blockIdx.x - team * parts;
    depth_ = threadIdx.x >> (__ffs(across) - 1);
    sample_ = (int64_t{team} * across + (threadIdx.x & (across - 1))) * kVector;
    outer_ = sample_ / tiling.inner;
    const int64_t start = part_ * tiling.span + depth_;
    const int64_t end = min((part_ + 1) * tiling.span, tiling.length);
    index_ = static_cast<unsigned>(start);
    offset_ = start * tiling.inner + sample_ - outer_ * tiling.inner;
    step_ = tiling.down * tiling.inner;
    count_ = is_live() ? (end - start + tiling.down - 1) >> (__ffs(tiling.down) - 1) : 0;
  }

  __device__ __forceinline__ void measure() {
    start_statistics();
#pragma unroll 1
    for (int batch = 0; batch < count_; batch += kBatch) {
      with_slots(batch, [&](auto for_each_slot) {
        load(batch, for_each_slot);
        branch_to_add(operation_,
                      [&]<bool kVariant>() { add_batch<kVariant>(batch, for_each_slot); });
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
      const First* values = operation_.first.template row<First>(outer_) + offset_;
      typename Operation::Label labels[kVector];
#pragma unroll
      for (int v = 0; v < kVector; ++v) {
        labels[v] = operation_.label(sample_ + v, values + v, tiling_.inner);
      }
#pragma unroll
      for (int v = 0; v < kVector; ++v) operation_.record(labels[v], statistics_[v], sample_ + v);
    }
  }

  __device__ __forceinline__ void finish(bool holds_batch) {
    using Out = typename Operation::Out;
    if (count_ == 0) return;
    typename Operation::Finisher finishers[kVector];
#pragma unroll
    for (int v = 0; v < kVector; ++v)
      finishers[v] = operation_.finisher(statistics_[v], sample_ + v);
    Out* out =
        static_cast<Out*>(operation_.out) + outer_ * tiling_.length * tiling_.inner + offset_;
#pragma unroll 1
    for (int batch = (count_ - 1) & -kBatch; batch >= 0; batch -= kBatch) {
      with_slots(batch, [&](auto for_each_slot) {
        if (!holds_batch) load(batch, for_each_slot);
        branch_on(operation_.variant(), [&]<bool kVariant>() {
          Out* address = out + batch * step_;
          for_each_slot([&](int slot) {
            const auto& inputs = inputs_[slot];
            const auto pack = Pack<Out, kVector>::from([&](int v) {
              return operation_.template finish<kVariant>(finishers[v], inputs.first[v],
                                                          inputs.second[v], index_of(batch, slot));
            });
            store_whole(address, pack);
            address += step_;
          });
        });
      });
      holds_batch = false;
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

  // Calls `body(for_each_slot)` for this thread's elements from number `batch` on. A whole batch
  // has code of its own, free of tests.
  template <class Body>
  __device__ __forceinline__ void with_slots(int batch, Body body) const {
    const int left = count_ - batch;
    branch_on(left >= kBatch, [&]<bool kWhole>() {
      body([&](auto visit) {
#pragma unroll
        for (int slot = 0; slot < kBatch - !kWhole; ++slot) {
          if (kWhole || slot == 0 || slot < left) visit(slot);
        }
      });
    });
  }

  __device__ __forceinline__ int index_of(int batch, int slot) const {
    return static_cast<int>(index_ + unsigned(batch + slot) * tiling_.down);
  }

  template <class ForEachSlot>
  __device__ __forceinline__ void load(int batch, ForEachSlot for_each_slot) {
    const auto load_from = [&]<class T>(const Rows& tensor, Pack<T, kVector> Slot::* member) {
      const T* address = tensor.row<T>(outer_) + offset_ + batch * step_;
      for_each_slot([&](int slot) {
        load_whole(address, inputs_[slot].*member);
        address += step_;
      });
    };
    load_from(operation_.first, &Slot::first);
    if constexpr (Operation::kHasSecond) load_from(operation_.second, &Slot::second);
  }

  template <bool kVariant, class ForEachSlot>
  __device__ __forceinline__ void add_batch(int batch, ForEachSlot for_each_slot) {
#pragma unroll
    for (int v = 0; v < kVector; ++v) {
      const auto largest = [&] {
        float most = -INFINITY;
        for_each_slot([&](int slot) { most = fmaxf(most, inputs_[slot].first[v]); });
        return most;
      };
      const Statistic own = measure_batch<kVariant>(operation_, largest, [&](auto visit) {
        for_each_slot([&](int slot) {
          visit(inputs_[slot].first[v], inputs_[slot].second[v], index_of(batch, slot));
        });
      });
      statistics_[v] = Statistic::merge(statistics_[v], own);
    }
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
  int64_t sample_, outer_;
  // This thread's elements of a column: their number, the first one's index and its place in the
  // outer row, and the distance between them.
  int count_;
  unsigned index_;
  int64_t offset_, step_;
  Slot inputs_[kBatch] = {};
  Statistic statistics_[kVector];
};

// Unless it is told that one block will do, ptxas spills on Ampere to fit a second.
#if __CUDA_ARCH__ < 900
constexpr int kMinColumnBlocks = 1;
#else
constexpr int kMinColumnBlocks = 0;
#endif

template <class Operation, int kVector>
__global__ void __launch_bounds__(kMaxColumnThreads, kMinColumnBlocks)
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
