// Runs an operation over short rows of awkward widths. In registers, such rows would waste lanes
// and write parts of cache sectors. Here a block copies many of them to shared memory as one flat
// run, each lane walks along a row there, and the results leave as a flat run.
#pragma once

#include <cuda_pipeline.h>

#include "probability/layout.h"
#include "probability/operation.cuh"

namespace hpc::probability {

template <class Operation>
class StagedKernel {
  using First = typename Operation::First;
  using Second = typename Inputs<Operation, 1>::Second;
  using Out = typename Operation::Out;
  using Statistic = typename Operation::Statistic;
  static constexpr bool kInPlace = sizeof(Out) == sizeof(First) || !Operation::kFinishes;

 public:
  static constexpr int kElementBytes =
      sizeof(First) + Operation::kHasSecond * sizeof(Second) + !kInPlace * sizeof(Out);

  __device__ __forceinline__ StagedKernel(const Operation& operation, const StagedTiling& tiling)
      : operation_(operation), tiling_(tiling) {
    extern __shared__ uint4 memory[];
    const int room = tiling.block_rows * tiling.width;
    first_row_ = int64_t{blockIdx.x} * tiling.block_rows;
    rows_ = static_cast<int>(min(int64_t{tiling.block_rows}, tiling.rows - first_row_));
    first_ = reinterpret_cast<First*>(memory);
    second_ = reinterpret_cast<Second*>(first_ + room);
    out_ = kInPlace ? reinterpret_cast<Out*>(first_)
                    : reinterpret_cast<Out*>(second_ + Operation::kHasSecond * room);
  }

  __device__ __forceinline__ void run() {
    copy_in(operation_.first, first_);
    if constexpr (Operation::kHasSecond) copy_in(operation_.second, second_);
    __pipeline_commit();
    __pipeline_wait_prior(0);
    __syncthreads();

    if (tiling_.step == 1) {
      walk_rows<1>();
    } else if (tiling_.step == 2) {
      walk_rows<2>();
    } else {
      walk_rows<kPackSize<typename Operation::Widest>>();
    }
    if constexpr (Operation::kFinishes) {
      __syncthreads();
      copy_out();
    }
  }

 private:
  // A thread's share of a row: aligned packs of kStep elements. Pairs may leave one element over.
  template <int kStep>
  struct Walk {
    int start;  // Of the row, in the block's run.
    int begin;  // Indices in the row.
    int end;
    bool has_single;
  };

  // The lanes of a warp take different rows, which keeps bank conflicts to two ways.
  template <int kStep>
  __device__ __forceinline__ void walk_rows() {
    const int across = tiling_.across, width = tiling_.width;
    const int member = kStep == 1 ? 0 : threadIdx.x >> (__ffs(across) - 1);
    const int begin = member * tiling_.span, end = min(begin + tiling_.span, width & -kStep);
#pragma unroll 1
    for (int row = threadIdx.x & (across - 1); row < tiling_.block_rows; row += across) {
      const bool live = row < rows_;
      // A thread without a row stays only for the barrier in `merge_down`.
      if (!live && (kStep == 1 || tiling_.down == 1)) return;
      const int start = live ? row * width : 0, lead = kStep == 2 ? start % 2 : 0;
      const bool has_single = kStep == 2 && width % 2 && member == tiling_.down - 1;
      compute(Walk<kStep>{start, lead + begin, lead + end, has_single}, first_row_ + row, live,
              member);
    }
  }

  template <int kSize>
  __device__ __forceinline__ Inputs<Operation, kSize> load(int place) const {
    Inputs<Operation, kSize> inputs{Pack<First, kSize>::load(first_ + place)};
    if constexpr (Operation::kHasSecond) inputs.second = Pack<Second, kSize>::load(second_ + place);
    return inputs;
  }

  // Calls `visit(inputs, index)` for each pack and for the single.
  template <int kStep, class Visit>
  __device__ __forceinline__ void for_each_pack(const Walk<kStep>& walk, Visit visit) const {
    int index = walk.begin;
    if constexpr (kStep == 2) {
      constexpr int kBatch = 4;
#pragma unroll 1
      for (; index + 2 * kBatch <= walk.end; index += 2 * kBatch) {
        // Loaded together, since the compiler moves no load ahead of an earlier store.
        Inputs<Operation, 2> batch[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) batch[i] = load<2>(walk.start + index + 2 * i);
#pragma unroll
        for (int i = 0; i < kBatch; ++i) visit(batch[i], index + 2 * i);
      }
    }
    if constexpr (kStep == 1) __builtin_assume(index < walk.end);
#pragma unroll 1
    for (; index < walk.end; index += kStep) visit(load<kStep>(walk.start + index), index);
    if constexpr (kStep == 2) {
      if (!walk.has_single) return;
      index = walk.start % 2 ? 0 : tiling_.width - 1;
      visit(load<1>(walk.start + index), index);
    }
  }

  template <int kStep>
  __device__ __forceinline__ Statistic measure(const Walk<kStep>& walk) const {
    const auto largest = [&] {
      Largest<First> most;
      for_each_pack(walk, [&](const auto& inputs, int) { most.take(inputs.first); });
      return most.value();
    };
    const auto for_each = [&](auto visit) {
      for_each_pack(walk, [&]<int kSize>(const Inputs<Operation, kSize>& inputs, int index) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) visit(inputs.first[i], inputs.second[i], index + i);
      });
    };
    Statistic own;
    branch_to_add(operation_, [&]<bool kVariant>() {
      own = measure_batch<kVariant>(operation_, largest, for_each);
    });
    return kStep == 1 ? own : merge_down(own);
  }

  // If several threads share a row, each of them has just that one.
  __device__ __forceinline__ Statistic merge_down(Statistic statistic) const {
    if (tiling_.down == 1) return statistic;
    __shared__ Statistic shared[kMaxStagedThreads];
    shared[threadIdx.x] = statistic;
    __syncthreads();
    int other = threadIdx.x & (tiling_.across - 1);
    statistic = shared[other];
#pragma unroll 1
    while ((other += tiling_.across) < blockDim.x) {
      statistic = Statistic::merge(statistic, shared[other]);
    }
    return statistic;
  }

  template <int kStep>
  __device__ __forceinline__ void compute(const Walk<kStep>& walk, int64_t sample, bool live,
                                          int member) {
    if constexpr (Operation::kFinishes) {
      Statistic statistic{};
      if constexpr (kMeasures<Operation>) statistic = measure(walk);
      if (!live) return;
      const auto finisher = operation_.finisher(statistic, sample);
      branch_on(operation_.variant(), [&]<bool kVariant>() {
        for_each_pack(walk, [&]<int kSize>(const Inputs<Operation, kSize>& inputs, int index) {
          Pack<Out, kSize>::from([&](int i) {
            return operation_.template finish<kVariant>(finisher, inputs.first[i], inputs.second[i],
                                                        index + i);
          }).store(out_ + walk.start + index);
        });
      });
    } else {
      const bool reports = live && member == 0;
      typename Operation::Label label{};
      if (reports) label = operation_.label(sample, first_ + walk.start, 1);
      const Statistic statistic = measure(walk);
      if (reports) operation_.record(label, statistic, sample);
    }
  }

  template <class T>
  __device__ __forceinline__ void copy_in(const Rows& tensor, T* staged) const {
    const T* source = tensor.row<T>(first_row_);
    const int count = rows_ * tiling_.width, step = blockDim.x * kPackSize<T>;
#pragma unroll 1
    for (int i = threadIdx.x * kPackSize<T>; i < count; i += step) {
      __pipeline_memcpy_async(staged + i, source + i, sizeof(Pack<T>));
    }
  }

  __device__ __forceinline__ void copy_out() const {
    Out* destination = static_cast<Out*>(operation_.out) + first_row_ * tiling_.width;
    const int count = rows_ * tiling_.width, whole = count & -kPackSize<Out>;
    const int step = blockDim.x * kPackSize<Out>;
#pragma unroll 1
    for (int i = threadIdx.x * kPackSize<Out>; i < whole; i += step) {
      Pack<Out>::load(out_ + i).store(destination + i);
    }
    if (const int i = whole + threadIdx.x; i < count) destination[i] = out_[i];
  }

  const Operation& operation_;
  const StagedTiling& tiling_;
  int64_t first_row_;
  int rows_;
  First* first_;
  Second* second_;
  Out* out_;
};

template <class Operation>
__global__ void __launch_bounds__(kMaxStagedThreads)
    staged_kernel(const __grid_constant__ Operation operation,
                  const __grid_constant__ StagedTiling tiling) {
  StagedKernel<Operation> kernel(operation, tiling);
  await_prior_kernels();
  kernel.run();
}

template <class Operation>
void run_staged(const Context& context, const Operation& operation, const StagedTiling& tiling) {
  const LaunchShape shape{
      ceil_div(tiling.rows, tiling.block_rows), tiling.across * tiling.down,
      tiling.block_rows * tiling.width * StagedKernel<Operation>::kElementBytes};
  launch<staged_kernel<Operation>>(context, shape, operation, tiling);
}

}  // namespace hpc::probability
