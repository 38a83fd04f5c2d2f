// The epilogue of a few neighbouring sums in one row of the output, with addends of any layout.
#pragma once

#include "device/activation.cuh"
#include "device/pack.cuh"
#include "gemm/thin/params.h"

namespace hpc::thin {

// Only a hint, so it may come before await_prior_kernels().
__device__ __forceinline__ void prefetch_to_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// Has the values worked out here, while the prior kernel runs, and not where they are first used.
template <class... Values>
__device__ __forceinline__ void settle(Values&... values) {
  const auto one = []<class Value>(Value& value) {
    if constexpr (sizeof(Value) == 8) {
      asm volatile("" : "+l"(value));
    } else {
      asm volatile("" : "+r"(value));
    }
    if constexpr (std::is_pointer_v<Value>) __builtin_assume(__isGlobal(value));
  };
  (one(values), ...);
}

// Calls body<Out>() for the output's type, given the factors'.
template <class T, class Body>
__device__ __forceinline__ void with_output_type(const Output& output, Body body) {
  if constexpr (sizeof(T) == 2) {
    if (!output.is_fp32) return body.template operator()<T>();
  }
  body.template operator()<float>();
}

// `column` is a multiple of kSize, and within the matrix.
template <class Out, int kSize>
class OutputRun {
 public:
  using Values = Pack<Out, kSize>;

  __device__ __forceinline__ OutputRun(const Output& output, int batch, int row, int column)
      : output_(&output),
        first_bias_(output.bias.at<Out>(0, 0, column)),
        first_residual_(output.residual.at<Out>(batch, row, column)),
        offset_((int64_t{batch} * output.size.m + row) * output.size.n + column),
        column_(column) {}

  __device__ __forceinline__ void settle_addresses() {
    settle(first_bias_, first_residual_, offset_);
  }

  // Apart from `finish`, so that the loads can be on their way meanwhile.
  __device__ __forceinline__ void load_addends() {
    if (output_->bias.data) load(first_bias_, output_->bias.strides.column, bias_);
    load_residual();
  }

  __device__ __forceinline__ void load_residual() {
    if (output_->residual.data) load(first_residual_, output_->residual.strides.column, residual_);
  }

  // The bias that was loaded still holds there.
  __device__ __forceinline__ OutputRun below(int rows) const {
    OutputRun run = *this;
    run.first_residual_ += rows * output_->residual.strides.row;
    run.offset_ += int64_t{rows} * output_->size.n;
    return run;
  }

  __device__ __forceinline__ void finish(const Pack<float, kSize>& sums) const {
    auto values = Values::from([&](int j) {
      const float addend = output_->beta * static_cast<float>(residual_[j]);
      return fmaf(output_->alpha, sums[j], static_cast<float>(bias_[j]) + addend);
    });
    if (output_->activation != Activation::kNone) {
      if (output_->kept) store(output_->kept, values);
      // The activation sees rounded sums, as it does after torch's own product.
      with_activation(output_->activation, [&]<Activation kKind>() {
        values = Values::from([&](int j) { return activate<kKind, Out>(values[j]); });
      });
    }
    store(output_->out, values);
  }

  // In place of `finish`, where there is no residual and no activation.
  __device__ __forceinline__ void finish_plain(const Pack<float, kSize>& sums) const {
    const auto value = [&](int j) {
      return fmaf(output_->alpha, sums[j], static_cast<float>(bias_[j]));
    };
    store(output_->out, Values::from(value));
  }

 private:
  __device__ __forceinline__ bool has(int j) const {
    return j == 0 || column_ + j < output_->size.n;
  }

  __device__ __forceinline__ void load(const Out* first, int64_t stride, Out (&values)[kSize]) {
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (has(j)) values[j] = first[j * stride];
    }
  }

  __device__ __forceinline__ Out* place_in(void* matrix) const {
    return static_cast<Out*>(matrix) + offset_;
  }

  __device__ __forceinline__ void store(void* matrix, const Values& values) const {
    Out* place = place_in(matrix);
    if (output_->size.n % kSize == 0) return values.store(place);
#pragma unroll
    for (int j = 0; j < kSize; ++j) {
      if (has(j)) place[j] = static_cast<Out>(values[j]);
    }
  }

  const Output* output_;
  const Out *first_bias_, *first_residual_;
  int64_t offset_;
  int column_;
  Out bias_[kSize] = {}, residual_[kSize] = {};
};

}  // namespace hpc::thin
