// Runs an operation over the last dimension, with the rows in registers.
#pragma once

#include "device/row_share.cuh"
#include "probability/access.cuh"
#include "probability/operation.cuh"

namespace hpc::probability {

// The widest operand is cut into 16-byte packs, and a narrower one into as many elements.
template <class T, class Share, class Value>
__device__ __forceinline__ void store_slot(const Share& share, T* part, int slot, Value value) {
  constexpr int kSize = Share::kSize;
  const auto pack = Pack<T, kSize>::from(value);
  if constexpr (kSize == kPackSize<T>) {
    share.store(part, slot, pack);
  } else if (share.inside(slot, 0) && share.inside(slot, kSize - 1)) {
    store_whole(part + share.offset(slot), pack);
  } else {
    share.for_each_in(slot, [&](int i) { part[share.offset(slot) + i] = static_cast<T>(pack[i]); });
  }
}

// Asks L2 for about these bytes, on Hopper.
__device__ __forceinline__ void prefetch_run(const void* start, unsigned bytes) {
#if __CUDA_ARCH__ >= 900
  asm volatile(
      "cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(bits_as<uint64_t>(start) / 16 * 16),
      "r"(bytes / 16 * 16));
#endif
}

// Makes the compiler unpack again, where it would keep a register for each element.
template <class T, int kSize>
__device__ __forceinline__ void forget_unpacked(Pack<T, kSize>& pack) {
  if constexpr (Pack<T, kSize>::kPaired) {
#pragma unroll
    for (uint32_t& word : pack.words) asm volatile("" : "+r"(word));
  }
}

template <class Operation, int kPacks, bool kRagged>
struct RowKernel {
  using Share = RowShare<typename Operation::Widest, kPacks, kRagged>;
  using Statistic = typename Operation::Statistic;

  const Operation& operation;
  const RowTiling& tiling;
  Share share{tiling};
  Inputs<Operation, Share::kSize> inputs[kPacks] = {};

  template <class T>
  __device__ __forceinline__ const T* part_of(const Rows& tensor) const {
    return computed_once(tensor.row<T>(share.row) + share.start);
  }

  __device__ __forceinline__ void load() {
    const auto* first = part_of<typename Operation::First>(operation.first);
    share.for_each_pack(
        [&](int slot) { load_whole(first + share.offset(slot), inputs[slot].first); });
    if constexpr (Operation::kHasSecond) {
      const auto* second = part_of<typename Operation::Second>(operation.second);
      share.for_each_pack(
          [&](int slot) { load_whole(second + share.offset(slot), inputs[slot].second); });
    }
  }

  __device__ __forceinline__ int index_of(int slot, int i) const {
    return static_cast<int>(share.column(slot)) + i;
  }

  // Keeps memory busy while the blocks on the card compute and wait for each other.
  // With two inputs, or none to write, that measures slower.
  __device__ __forceinline__ void prefetch(int ahead) const {
    if (Operation::kHasSecond || !Operation::kFinishes) return;
    if (ahead == 0 || share.member != 0 || share.row + ahead >= tiling.rows) return;
    using First = typename Operation::First;
    const First* part = operation.first.template row<First>(share.row + ahead) + share.start;
    prefetch_run(part, share.count * sizeof(First));
  }

  __device__ __forceinline__ float largest() const {
    Largest<typename Operation::First> most;
    share.for_each_pack([&](int slot) {
      if (kRagged && slot == 0) {
        share.for_each_in(slot, [&](int i) { most.take(inputs[slot].first[i]); });
      } else {
        most.take(inputs[slot].first);
      }
    });
    return most.value();
  }

  __device__ __forceinline__ Statistic measure(RowReducer& reducer) {
    const auto for_each = [&](auto visit) {
      share.for_each([&](int slot, int i) {
        visit(inputs[slot].first[i], inputs[slot].second[i], index_of(slot, i));
      });
    };
    Statistic own;
    branch_to_add(operation, [&]<bool kVariant>() {
      own = measure_batch<kVariant>(operation, [&] { return largest(); }, for_each);
    });
    return reducer.within_part(own);
  }

  __device__ __forceinline__ void finish(const Statistic& statistic) {
    if (share.row >= tiling.rows) return;
    if constexpr (requires { operation.report(statistic, 0); }) {
      if (share.member == 0 && share.part == 0) operation.report(statistic, share.row);
    }
    const auto finisher = operation.finisher(statistic, share.row);
    auto* part = computed_once(static_cast<typename Operation::Out*>(operation.out) +
                               share.row * tiling.width + share.start);
    branch_on(operation.variant(), [&]<bool kVariant>() {
      share.for_each_pack([&](int slot) {
        auto& [first, second] = inputs[slot];
        forget_unpacked(first);
        if constexpr (Operation::kHasSecond) forget_unpacked(second);
        store_slot(share, part, slot, [&](int i) {
          // A neighbouring row's element is computed and dropped, but needs an index in range.
          const int index = share.inside(slot, i) ? index_of(slot, i) : 0;
          return operation.template finish<kVariant>(finisher, first[i], second[i], index);
        });
      });
    });
  }

  __device__ __forceinline__ void record(RowReducer& reducer, const RowMeeting& meeting) {
    const bool reports = share.member == 0 && share.row < tiling.rows;
    // Fetched first, so that its latency passes while the row is measured.
    typename Operation::Label label{};
    if (reports && tiling.parts == 1) {
      const auto* values = operation.first.template row<typename Operation::First>(share.row);
      label = operation.label(share.row, values, 1);
    }
    const Statistic statistic = measure(reducer);
    if (!reports) return;
    if (tiling.parts == 1) return operation.record(label, statistic, share.row);
    reinterpret_cast<Statistic*>(meeting.slots)[share.row * tiling.parts + share.part] = statistic;
  }
};

template <class Operation>
struct RowParams {
  Operation operation;
  RowTiling tiling;
  int ahead;
};

// Left to choose, ptxas spills to stay at 32. Up to 64 allow a block of 1024 threads, which
// an operation that only measures has no use for.
template <class Operation>
constexpr int most_registers(int packs) {
  if (Operation::kHasSecond || !kMeasures<Operation>) return packs == 2 ? 48 : 64;
  if (!Operation::kFinishes) return sizeof(typename Operation::Statistic) < 16 ? 64 : 80;
  return packs == 2 ? 32 : packs == 4 ? 48 : 64;
}

template <class Operation, int kPacks, bool kRagged>
__global__ void __maxnreg__(most_registers<Operation>(kPacks))
    row_kernel(const __grid_constant__ RowParams<Operation> params,
               const __grid_constant__ RowMeeting meeting) {
  RowKernel<Operation, kPacks, kRagged> kernel{params.operation, params.tiling};
  if constexpr (!kMeasures<Operation>) {
    await_prior_kernels();
    kernel.load();
    kernel.prefetch(params.ahead);
    kernel.finish({});
  } else {
    RowReducer reducer(params.tiling, meeting);
    await_prior_kernels();
    kernel.load();
    kernel.prefetch(params.ahead);
    if constexpr (Operation::kFinishes) {
      const auto row = reducer.whole_row(kernel.share, [&] { return kernel.measure(reducer); });
      if (!reducer.only_measures()) kernel.finish(row);
    } else {
      kernel.record(reducer, meeting);
    }
  }
}

template <int... kPackChoices, class Operation>
void run_on_rows(const Context& context, const Operation& operation, const RowTiling& tiling,
                 int ahead, void* workspace) {
  const RowParams<Operation> params{operation, tiling, ahead};
  dispatch_value<kPackChoices...>(tiling.packs, [&]<int kPacks>() {
    dispatch_value<false, true>(tiling.ragged, [&]<bool kRagged>() {
      constexpr auto kKernel = row_kernel<Operation, kPacks, kRagged>;
      if constexpr (kMeasures<Operation> && Operation::kFinishes) {
        launch_rows<kKernel, typename Operation::Statistic>(context, tiling, tiling.teams(),
                                                            workspace, params);
      } else {
        launch<kKernel>(context, {tiling.teams() * tiling.parts, tiling.block_threads}, params,
                        RowMeeting{static_cast<StatisticSlot*>(workspace), 0});
      }
    });
  });
}

}  // namespace hpc::probability
