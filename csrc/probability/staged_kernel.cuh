// Runs an operation over short rows that start anywhere in a pack. In registers, such rows would
// waste lanes and write their ends an element at a time. Here a block copies many of them to shared
// memory as one flat run, each lane walks along a row there, and the results leave as a flat run.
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

    // The lanes of a warp take different rows, which keeps bank conflicts to two ways.
    const int across = tiling_.across, member = threadIdx.x >> (__ffs(across) - 1);
    const int pairs = tiling_.width / 2, each = (pairs + tiling_.down - 1) >> (__ffs(tiling_.down) - 1);
    branch_on(operation_.variant(), [&]<bool kVariant>() {
#pragma unroll 1
      for (int row = threadIdx.x & (across - 1); row < tiling_.block_rows; row += across) {
        const int start = row * tiling_.width;
        const Walk walk{start, start % 2 + 2 * member * each,
                        row < rows_ ? min(each, pairs - member * each) : 0,
                        row < rows_ && member == tiling_.down - 1 && tiling_.width % 2};
        compute<kVariant>(walk, first_row_ + row, row < rows_, member);
      }
    });
    if constexpr (Operation::kFinishes) {
      __syncthreads();
      copy_out();
    }
  }

 private:
  // A thread's share of a row: aligned pairs of elements, and perhaps the one that is left over.
  struct Walk {
    int start;  // Of the row, in the block's run.
    int index;  // Of the first pair, in the row.
    int pairs;
    bool has_single;
  };

  // Calls `visit(inputs, index)` for each pair and for the single.
  template <class Visit>
  __device__ __forceinline__ void for_each_pack(const Walk& walk, Visit visit) const {
    const auto at = [&]<int kSize>(int index) {
      Inputs<Operation, kSize> inputs{Pack<First, kSize>::load(first_ + walk.start + index)};
      if constexpr (Operation::kHasSecond) inputs.second = Pack<Second, kSize>::load(second_ + walk.start + index);
      return inputs;
    };
    constexpr int kBatch = 4;
    int index = walk.index;
    const int end = index + 2 * walk.pairs;
#pragma unroll 1
    for (; index + 2 * kBatch <= end; index += 2 * kBatch) {
      // Loaded together, since the compiler moves no load ahead of an earlier store.
      Inputs<Operation, 2> batch[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) batch[i] = at.template operator()<2>(index + 2 * i);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) visit(batch[i], index + 2 * i);
    }
#pragma unroll 1
    for (; index < end; index += 2) visit(at.template operator()<2>(index), index);
    if (walk.has_single) {
      index = walk.start % 2 ? 0 : tiling_.width - 1;
      visit(at.template operator()<1>(index), index);
    }
  }

  template <bool kVariant>
  __device__ __forceinline__ Statistic measure(const Walk& walk) const {
    const auto largest = [&] {
      Largest<First> most;
      for_each_pack(walk, [&](const auto& inputs, int) { most.take(inputs.first); });
      return most.value();
    };
    return measure_batch<kVariant>(operation_, largest, [&](auto visit) {
      for_each_pack(walk, [&]<int kSize>(const Inputs<Operation, kSize>& inputs, int index) {
#pragma unroll
        for (int i = 0; i < kSize; ++i) visit(inputs.first[i], inputs.second[i], index + i);
      });
    });
  }

  // If several threads share a row, a block has just one row for each of them.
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

  template <bool kVariant>
  __device__ __forceinline__ void compute(const Walk& walk, int64_t sample, bool live, int member) {
    if constexpr (Operation::kFinishes) {
      Statistic statistic{};
      if constexpr (kMeasures<Operation>) statistic = merge_down(measure<kVariant>(walk));
      if (!live) return;
      const auto finisher = operation_.finisher(statistic, sample);
      for_each_pack(walk, [&]<int kSize>(const Inputs<Operation, kSize>& inputs, int index) {
        Pack<Out, kSize>::from([&](int i) {
          return operation_.template finish<kVariant>(finisher, inputs.first[i], inputs.second[i],
                                                      index + i);
        }).store(out_ + walk.start + index);
      });
    } else {
      const bool reports = live && member == 0;
      typename Operation::Label label{};
      if (reports) label = operation_.label(sample, first_ + walk.start, 1);
      const Statistic statistic = merge_down(measure<kVariant>(walk));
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
  const LaunchShape shape{ceil_div(tiling.rows, tiling.block_rows), tiling.across * tiling.down,
                          tiling.block_rows * tiling.width * StagedKernel<Operation>::kElementBytes};
  launch<staged_kernel<Operation>>(context, shape, operation, tiling);
}

}  // namespace hpc::probability
