// Persistent blocks step through the rows. A thread keeps its columns throughout, so it sums the
// parameters' gradients in registers; `column_sums` then adds up the teams.
#include "device/column_sum.h"
#include "device/row_share.cuh"
#include "reduction/moments.cuh"
#include "reduction/norm.h"
#include "reduction/parameters.cuh"
#include "reduction/row_ring.cuh"

namespace hpc {
namespace {

constexpr int kMaxThreads = 512;

struct GradientMoments {
  Moments x;
  float weighted;  // The sum of weight * grad,
  float cross;     // and of that times x - pivot.

  static __device__ __forceinline__ GradientMoments identity() { return {}; }
  static __device__ __forceinline__ GradientMoments merge(GradientMoments first,
                                                          GradientMoments second) {
    const Moments x = Moments::merge(first.x, second.x);
    const auto cross = [&](const GradientMoments& part) {
      return part.cross + (part.x.pivot - x.pivot) * part.weighted;
    };
    return {x, first.weighted + second.weighted, cross(first) + cross(second)};
  }
};

// In two floats: where a few elements make up most of a row, the fit cancels nearly all of them.
struct Slope {
  float high, low;
};

__device__ __forceinline__ Slope fit_slope(const GradientMoments& row,
                                           const Standardizer& standardize,
                                           const NormBackwardParams& params) {
  const float cross = row.cross - standardize.excess * row.weighted;
  const float squares = row.x.squares - standardize.excess * row.x.sum;
  const float padding = params.eps * row.x.count;
  const float inverse = standardize.scale * standardize.scale * params.per_column;
  const auto error = [&](float slope) {
    return fmaf(-slope, padding, fmaf(-slope, squares, cross)) * inverse;
  };
  const float rough = cross * inverse, high = __fadd_rn(rough, error(rough));
  return {high, error(high)};
}

enum Operand { kX, kGrad, kGradTotal };

// A thread's weights in fp32: in registers, or else in shared memory as [quad][thread].
template <int kPacks, int kSize, bool kInRegisters>
class Weights {
 public:
  using Values = Pack<float, kSize>;

  __device__ __forceinline__ explicit Weights(void* memory)
      : own_(static_cast<Pack<float>*>(memory) + threadIdx.x) {}

  __device__ __forceinline__ void set(int slot, const Values& source) {
    if constexpr (kInRegisters) {
      held_[slot] = source;
    } else {
#pragma unroll
      for (int quad = 0; quad < kQuads; ++quad) {
        at(slot, quad) = Pack<float>::from([&](int i) { return source[4 * quad + i]; });
      }
    }
  }

  __device__ __forceinline__ Values operator[](int slot) const {
    if (kInRegisters) return held_[slot];
    Pack<float> quads[kQuads];
#pragma unroll
    for (int quad = 0; quad < kQuads; ++quad) quads[quad] = at(slot, quad);
    return bits_as<Values>(quads);
  }

 private:
  static constexpr int kQuads = kSize / 4;

  __device__ __forceinline__ Pack<float>& at(int slot, int quad) const {
    return own_[(slot * kQuads + quad) * blockDim.x];
  }

  Pack<float>* own_;
  Values held_[kPacks];
};

// Adds up the sums of the block's rows in `scratch`, and writes them to its team's row of partials.
// There, a second parameter's sums follow the first's.
template <class T, int kPacks, bool kRagged, int kSums>
__device__ __forceinline__ void write_partials(
    const RowShare<T, kPacks, kRagged>& share, const NormBackwardParams& params,
    const Pack<float, kPackSize<T>> (&sums)[kSums][kPacks], float* scratch) {
  constexpr int kSize = kPackSize<T>, kRun = kRagged ? 1 : 4, kBatch = 4;
  using Run = Pack<float, kRun>;
  const RowTiling& tiling = params.sweep.tiling;
  const unsigned threads = tiling.threads, groups = thread_quotient(blockDim.x, threads);
  const unsigned team = tiling.parts == 1 ? blockIdx.x : blockIdx.x / tiling.parts;
  const int pitch = threads * kPacks * kSize;
  // Each row of `scratch` starts at the pack that holds the part's first column.
  const auto origin = [&](unsigned group) {
    const unsigned elements_before = (team * groups + group) * static_cast<unsigned>(tiling.width);
    return scratch + group * kSums * pitch + (kRagged ? elements_before % kSize : 0);
  };
  float* own = origin(thread_quotient(threadIdx.x, threads));
  __syncthreads();
#pragma unroll
  for (int slot = 0; slot < kPacks; ++slot) {
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) {
      if (share.covers(slot)) sums[sum][slot].store(own + sum * pitch + share.offset(slot));
    }
  }
  __syncthreads();

  float* partials = params.partials + team * tiling.width + share.start;
  const int64_t second = params.sweep.teams * tiling.width;
#pragma unroll 1
  for (int offset = threadIdx.x * kRun; offset < share.count; offset += blockDim.x * kRun) {
    Run totals[kSums] = {};
#pragma unroll 1
    for (unsigned first = 0; first < groups; first += kBatch) {
#pragma unroll
      for (int sum = 0; sum < kSums; ++sum) {
        Run runs[kBatch];
#pragma unroll
        for (int i = 0; i < kBatch; ++i) {
          runs[i] =
              first + i < groups ? Run::load(origin(first + i) + sum * pitch + offset) : Run{};
        }
        totals[sum] = totals[sum] + ((runs[0] + runs[1]) + (runs[2] + runs[3]));
      }
    }
#pragma unroll
    for (int sum = 0; sum < kSums; ++sum) totals[sum].store(partials + sum * second + offset);
  }
}

template <class T, int kPacks, bool kRagged, bool kCentered>
__global__ void __launch_bounds__(kMaxThreads, 1)
    norm_backward_kernel(const __grid_constant__ NormBackwardParams params, RowMeeting meeting) {
  constexpr int kSize = kPackSize<T>;
  // With more elements, the sums take the registers, and each pass reads shared memory again.
  constexpr bool kInRegisters = kPacks * kSize <= 16;
  extern __shared__ float4 shared_memory[];
  const RowTiling& tiling = params.sweep.tiling;
  RowShare<T, kPacks, kRagged> share(tiling);
  RowReducer reducer(tiling, meeting);
  RowRing<T, kPacks> ring(shared_memory, params.sweep, params.grad_total.data ? 3 : 2);
  Weights<kPacks, kSize, kInRegisters> weights(ring.end());
  const float per_column = params.per_column;

  // From the last rows to the first: the kernel before this one has left the last ones in L2.
  const int64_t stride = params.sweep.teams * thread_quotient(blockDim.x, tiling.threads);
  share.move_to(share.row + (params.sweep.steps - 1) * stride, tiling);
  const auto refill = [&](int64_t row) {
    if (static_cast<uint64_t>(row) < static_cast<uint64_t>(tiling.rows)) {
      ring.copy(kX, share, params.x, row);
      ring.copy(kGrad, share, params.grad, row);
      if (params.grad_total.data && !reducer.only_measures()) {
        ring.copy(kGradTotal, share, params.grad_total, row);
      }
    }
    ring.advance();
  };
  // Admitted early, the column sum would crowd onto the first multiprocessors to finish.
  await_prior_kernels(/*admits_next=*/false);

  // The weights are asked for ahead of the rows, and looked at only after those have been.
  Pack<T> loaded[kPacks][4 / sizeof(T)];
  using Wide = Pack<float, kSize>;
  if (sizeof(T) == 4 || params.fp32_parameters) {
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot) {
      const Wide wide = load_parameter<float>(params.weight, 1.0f, share, slot);
      memcpy(loaded[slot], &wide, sizeof(wide));
    }
  } else {
#pragma unroll
    for (int slot = 0; slot < kPacks; ++slot)
      loaded[slot][0] = load_parameter<T>(params.weight, 1.0f, share, slot);
  }
#pragma unroll 1
  for (int stage = 0; stage < params.sweep.stages; ++stage) refill(share.row - stage * stride);
#pragma unroll
  for (int slot = 0; slot < kPacks; ++slot) {
    const Wide widened = Wide::from([&](int i) { return loaded[slot][0][i]; });
    weights.set(slot, params.fp32_parameters ? bits_as<Wide>(loaded[slot]) : widened);
  }

  Pack<float, kSize> sums[1 + kCentered][kPacks] = {};  // For the weight and the bias.
  for (int steps = static_cast<int>(params.sweep.steps); steps > 0; --steps) {
    ring.await();
    Pack<T> held[2][kPacks] = {};
    if constexpr (kInRegisters) {
#pragma unroll
      for (int slot = 0; slot < kPacks; ++slot) {
        held[kX][slot] = ring.at(kX, slot), held[kGrad][slot] = ring.at(kGrad, slot);
      }
    }
    const auto read = [&](Operand operand, int slot) {
      return kInRegisters ? held[operand][slot] : ring.at(operand, slot);
    };

    const auto measure_about = [&](float pivot) {
      float sum = 0, squares = 0, weighted = 0, cross = 0;
      share.for_each_pack([&](int slot) {
        const Pack<T> x = read(kX, slot), grad = read(kGrad, slot);
        const auto weight = weights[slot];
        share.for_each_in(slot, [&](int i) {
          const float deviation = x[i] - pivot, product = __fmul_rn(weight[i], grad[i]);
          sum += deviation, squares += deviation * deviation;
          weighted += product, cross += product * deviation;
        });
      });
      const float count = share.count;
      if constexpr (kCentered) {
        const auto [all] = reducer.within_part<true>(Sums<4>{sum, squares, weighted, cross});
        return GradientMoments{{count, pivot, all[0], all[1]}, all[2], all[3]};
      } else {
        const auto [all] = reducer.within_part<true>(Sums<2>{squares, cross});
        return GradientMoments{{count, 0, 0, all[0]}, 0, all[1]};
      }
    };
    const GradientMoments row = reducer.whole_row(share, [&] {
      GradientMoments part = measure_about(0);
      if (kCentered) recenter(part.x, [&](float pivot) { part = measure_about(pivot); });
      return part;
    });

    if (!reducer.only_measures()) {
      const Standardizer standardize(row.x, per_column, params.eps);
      const float scale = standardize.scale;
      // The norm ignores a row's shift and scale, so the gradient is what remains of weight * grad
      // after its straight-line fit to x.
      const Slope slope = fit_slope(row, standardize, params);
      const float intercept = row.weighted * per_column - standardize.excess * slope.high;
      T* grad_x = share.part_of(params.grad_x, tiling);
      share.for_each_pack([&](int slot) {
        const Pack<T> x = read(kX, slot), grad = read(kGrad, slot);
        const auto weight = weights[slot];
        float result[kSize];
#pragma unroll
        for (int i = 0; i < kSize; ++i) {
          const float standard = kCentered ? standardize(x[i]) : x[i] * scale;
          const float product = __fmul_rn(weight[i], grad[i]);
          sums[0][slot].words[i] += grad[i] * standard;
          if constexpr (kCentered) sums[1][slot].words[i] += grad[i];
          const float deviation = kCentered ? x[i] - standardize.pivot : x[i];
          float remainder = fmaf(-deviation, slope.high, kCentered ? product - intercept : product);
          // A 16-bit LayerNorm has no time for it, and its intercept is no more exact.
          if (!kCentered || sizeof(T) == 4) remainder = fmaf(-deviation, slope.low, remainder);
          result[i] = remainder * scale;
        }
        if (params.grad_total.data) {
          const Pack<T> grad_total = ring.at(kGradTotal, slot);
#pragma unroll
          for (int i = 0; i < kSize; ++i) result[i] += grad_total[i];
        }
        share.store(grad_x, slot, Pack<T>::from([&](int i) { return result[i]; }));
      });
    }
    refill(share.row - params.sweep.stages * stride);
    share.move_to(share.row - stride, tiling);
  }

  admit_next_kernel();
  if (params.partials && !reducer.only_measures()) {
    write_partials(share, params, sums, reinterpret_cast<float*>(shared_memory));
  }
}

}  // namespace

void norm_backward(const Context& context, const NormBackwardParams& params) {
  const auto& [tiling, teams, steps, stages] = params.sweep;
  require(stages >= 2 && stages <= kMaxStages, "a ring that can hold the partial sums");
  dispatch_float(params.dtype, [&]<class T>() {
    dispatch_value<2, 4>(tiling.packs, [&]<int kPacks>() {
      dispatch_value<false, true>(tiling.ragged, [&]<bool kRagged>() {
        dispatch_value<false, true>(params.centered, [&]<bool kCentered>() {
          launch_rows<norm_backward_kernel<T, kPacks, kRagged, kCentered>, GradientMoments>(
              context, tiling, teams, params.workspace, params, params.shared_bytes);
        });
      });
    });
  });
  if (!params.partials) return;
  const auto sum_of = [&](const float* partials, const ParameterGradient& gradient) {
    return ColumnSum{partials, teams, tiling.width, gradient.data, gradient.dtype};
  };
  column_sums(context, sum_of(params.partials, params.grad_weight),
              sum_of(params.partials + teams * tiling.width, params.grad_bias));
}

}  // namespace hpc
