// What the row, staged and column kernels compute. An operation measures each sample, then finishes
// each element from its sample's statistic, or does just one of the two. It derives from
// `Operands`, and has:
//
//   bool variant() const;  // A switch that is too costly to test for each element.
//   // If it measures, a `Statistic` as in device/row_reducer.cuh, and
//   void add<kVariant>(Statistic&, float first, float second, int index) const;
//   float measured<kVariant>(float first) const;  // Optional: a rising function that `add`
//   applies.
//   // If it finishes,
//   void report(Statistic, int64_t sample) const;  // Optional: the row kernel calls it once a row.
//   Finisher finisher(Statistic, int64_t sample) const;
//   float finish<kVariant>(Finisher, float first, float second, int index) const;
//   // and if not, for samples that are in one part (the others' go to the workspace),
//   Label label(int64_t sample, const First* values, int64_t stride) const;
//   void record(Label, Statistic, int64_t sample) const;
#pragma once

#include "core/rows.h"
#include "device/row_reducer.cuh"

namespace hpc::probability {

// Stands for an input that an operation does not have.
struct Absent {};

template <class FirstType, class SecondType, class OutType>
struct Operands {
  using First = FirstType;
  using Second = SecondType;
  using Out = OutType;
  static constexpr bool kHasSecond = !std::is_same_v<Second, Absent>;
  static constexpr bool kFinishes = !std::is_same_v<Out, Absent>;
  static constexpr bool kAddsByVariant = true;  // Hidden where only `finish` has variants.
  using Widest = std::conditional_t<sizeof(Second) == 4 || sizeof(Out) == 4, float, First>;

  Rows first;
  Rows second;
  void* out;
};

template <class Operation>
constexpr bool kMeasures = !std::is_same_v<typename Operation::Statistic, Absent>;

// The same elements of both inputs. An absent one stays zero.
template <class Operation, int kSize>
struct Inputs {
  using Second = std::conditional_t<Operation::kHasSecond, typename Operation::Second, float>;
  Pack<typename Operation::First, kSize> first;
  Pack<Second, kSize> second;
};

// A running maximum that compares 16-bit values two at a time.
template <class T>
class Largest {
  using Pair = std::conditional_t<std::is_same_v<T, bf16>, __nv_bfloat162, __half2>;

 public:
  __device__ __forceinline__ void take(float value) { single_ = fmaxf(single_, value); }

  template <int kSize>
  __device__ __forceinline__ void take(const Pack<T, kSize>& pack) {
#pragma unroll
    for (const auto word : pack.words) {
      if constexpr (Pack<T, kSize>::kPaired) {
        pair_ = __hmax2(pair_, bits_as<Pair>(word));
      } else {
        take(static_cast<float>(word));
      }
    }
  }

  __device__ __forceinline__ float value() const {
    if constexpr (sizeof(T) == 4) return single_;
    return fmaxf(single_, fmaxf(__low2float(pair_), __high2float(pair_)));
  }

 private:
  float single_ = -INFINITY;
  Pair pair_ = bits_as<Pair>(std::is_same_v<T, bf16> ? 0xff80ff80u : 0xfc00fc00u);  // Both -inf.
};

// Calls a template lambda, under one branch.
template <class Body>
__device__ __forceinline__ void branch_on(bool variant, Body body) {
  if (variant) {
    body.template operator()<true>();
  } else {
    body.template operator()<false>();
  }
}

template <class Operation, class Body>
__device__ __forceinline__ void branch_to_add(const Operation& operation, Body body) {
  branch_on(Operation::kAddsByVariant && operation.variant(), body);
}

// The statistic of a batch. `for_each(visit)` calls `visit(first, second, index)` on each element,
// and `largest()` gives the largest first.
template <bool kVariant, class Operation, class FindLargest, class ForEach>
__device__ __forceinline__ auto measure_batch(const Operation& operation, FindLargest largest,
                                              ForEach for_each) {
  auto statistic = Operation::Statistic::identity();
  if constexpr (requires { operation.template measured<kVariant>(0.0f); }) {
    statistic.announce(operation.template measured<kVariant>(largest()));
  } else if constexpr (requires { statistic.announce(0.0f); }) {
    statistic.announce(largest());
  }
  for_each([&](float first, float second, int index) {
    operation.template add<kVariant>(statistic, first, second, index);
  });
  return statistic;
}

// Calls `body<T, Wide>()`, where Wide is float if `widened` and otherwise T.
template <class Body>
void dispatch_widened(DType dtype, bool widened, Body&& body) {
  dispatch_float(dtype, [&]<class T>() {
    if (widened) return body.template operator()<T, float>();
    body.template operator()<T, T>();
  });
}

}  // namespace hpc::probability
