// Reads the logits once. A sample's loss is recorded where its statistic becomes whole: in the row
// or column kernel, or else in one that merges the parts. A last kernel totals the losses.

// A label out of range fails as in torch, by an assertion on the device.
#undef NDEBUG
#include <algorithm>
#include <cassert>

#include "probability/loss.cuh"

namespace hpc::probability {
namespace {

constexpr int kMergeThreads = 128;
constexpr int kTotalThreads = 1024;
constexpr int kTermsInFlight = 8;

template <class T, class Probability, bool kDense>
struct Loss : Operands<T, Probability, Absent> {
  using Statistic = std::conditional_t<kDense, DenseSums, ExpSum<T>>;
  struct Label {
    float logit;
    float weight;
    bool ignored;
    bool in_range;
  };

  LossProblem problem;
  AnyFloats loss;
  Term* terms;
  float* divisor;

  __device__ bool variant() const { return kDense && problem.weight.data; }

  template <bool kWeighted>
  __device__ void add(Statistic& statistic, float x, float probability, int index) const {
    if constexpr (kDense) {
      const float coefficient = dense_coefficient<kWeighted>(problem, probability, index);
      statistic.exps.add(x);
      statistic.mass += coefficient;
      statistic.gap -= coefficient * (x - statistic.exps.max);
    } else {
      statistic.add(x);
    }
  }

  __device__ Label label(int64_t sample, const T* logits, int64_t stride) const {
    if (problem.labels == nullptr) return {0, 1, false, true};
    const int64_t label = problem.labels[sample];
    if (label == problem.ignore_index) return {0, 0, true, true};
    if (!is_class(problem, label)) return {0, 0, true, false};
    return {static_cast<float>(logits[label * stride]), weight_of(problem, label), false, true};
  }

  __device__ void record(Label label, Statistic statistic, int64_t sample) const {
    assert(label.in_range && "hpc_ops.cross_entropy: a target is not a class, nor ignore_index");
    const auto exps = [&] {
      if constexpr (kDense)
        return statistic.exps;
      else
        return statistic;
    }();
    const float log_sum = exps.sum.log();
    float value = 0, mass = 0;
    if constexpr (kDense) {
      value = fmaf(statistic.mass, log_sum, statistic.gap);
      mass = statistic.mass;
    }
    if (problem.labels) {
      const float coefficient = problem.kept * label.weight;
      value += coefficient * ((exps.max - label.logit) + log_sum);
      mass += coefficient;
    }
    if (label.ignored) value = 0;
    problem.summaries[sample] = {exps.max, mass * exps.sum.reciprocal()};
    if (problem.reduction == Reduction::kNone) {
      write(loss, sample, value);
      if (sample == 0) *divisor = 1;
    } else {
      terms[sample] = {value, label.weight};
    }
  }
};

// A warp takes a sample.
template <class Operation>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ Operation operation,
                 const typename Operation::Statistic* partials, int64_t samples, int parts,
                 int64_t inner) {
  using Statistic = typename Operation::Statistic;
  const int64_t sample = (int64_t{blockIdx.x} * kMergeThreads + threadIdx.x) / kWarpSize;
  const int lane = threadIdx.x % kWarpSize;
  await_prior_kernels();
  if (sample >= samples) return;
  const auto* logits = operation.first.template row<typename Operation::First>(sample / inner);
  const auto label = operation.label(sample, logits + sample % inner, inner);
  Statistic statistic = Statistic::identity();
#pragma unroll 4
  for (int part = lane; part < parts; part += kWarpSize) {
    statistic = Statistic::merge(statistic, partials[sample * parts + part]);
  }
  statistic = merge_lanes(statistic);
  if (lane == 0) operation.record(label, statistic, sample);
}

struct Total {
  double loss;
  double weight;

  static __device__ Total identity() { return {}; }
  static __device__ Total merge(Total first, Total second) {
    return {first.loss + second.loss, first.weight + second.weight};
  }
};

// A lone block writes the loss and its divisor. Of several, each writes a subtotal.
__global__ void __launch_bounds__(kTotalThreads)
    total_kernel(const Term* terms, int64_t count, Term* subtotals, bool mean, AnyFloats loss,
                 float* divisor) {
  __shared__ StatisticSlot warps[kTotalThreads / kWarpSize];
  const int64_t step = int64_t{gridDim.x} * blockDim.x;
  await_prior_kernels();
  Total total{};
  for (int64_t start = blockIdx.x * blockDim.x + threadIdx.x; start < count;
       start += kTermsInFlight * step) {
    Term batch[kTermsInFlight];
#pragma unroll
    for (int i = 0; i < kTermsInFlight; ++i) {
      batch[i] = start + i * step < count ? terms[start + i * step] : Term{};
    }
    for (const Term& term : batch) total = Total::merge(total, {term.loss, term.weight});
  }
  total = merge_lanes(total);
  if (threadIdx.x % kWarpSize == 0) warps[threadIdx.x / kWarpSize] = StatisticSlot::of(total);
  __syncthreads();
  if (threadIdx.x >= kWarpSize) return;
  total = merge_slots<Total>(warps, blockDim.x / kWarpSize);
  if (threadIdx.x != 0) return;
  if (gridDim.x > 1) {
    subtotals[blockIdx.x] = {static_cast<float>(total.loss), static_cast<float>(total.weight)};
  } else {
    *divisor = mean ? static_cast<float>(total.weight) : 1.0f;
    write(loss, 0, static_cast<float>(mean ? total.loss / total.weight : total.loss));
  }
}

void total(const Context& context, const TotalParams& params, const Term* terms, int64_t count) {
  const int64_t batches = ceil_div(count, kTermsInFlight);
  const int64_t blocks = std::min<int64_t>(ceil_div(batches, 2 * kTotalThreads), kMaxTotalBlocks);
  const int64_t threads =
      std::min<int64_t>(ceil_div(batches, kWarpSize) * kWarpSize, kTotalThreads);
  Term* subtotals = static_cast<Term*>(params.workspace);
  launch<total_kernel>(context, {blocks, static_cast<int>(threads)}, terms, count, subtotals,
                       params.reduction == Reduction::kMean, params.loss, params.divisor);
  if (blocks > 1) total(context, params, subtotals, blocks);
}

}  // namespace

void total_loss(const Context& context, const TotalParams& params) {
  total(context, params, terms_in(params.workspace), params.samples);
}

void cross_entropy_forward(const Context& context, const CrossEntropyParams& params) {
  const LossProblem& problem = params.problem;
  const Layout& layout = params.layout;
  const int64_t samples = layout.samples();
  Term* terms = terms_in(params.workspace);
  void* partials = terms + samples + samples % 2;
  dispatch_loss(problem, [&]<class T, class Probability, bool kDense>() {
    using Operation = Loss<T, Probability, kDense>;
    const Operation operation{{problem.x, problem.probabilities, nullptr},
                              problem,
                              params.loss,
                              terms,
                              divisor_of(problem, samples)};
    if constexpr (Operation::kHasSecond) {
      run<4>(context, operation, layout, partials);
    } else {
      run<4, 9>(context, operation, layout, partials);
    }
    if (layout.parts() == 1) return;
    launch<merge_kernel<Operation>>(
        context, {ceil_div(samples, kMergeThreads / kWarpSize), kMergeThreads}, operation,
        static_cast<const typename Operation::Statistic*>(partials), samples, layout.parts(),
        std::max<int64_t>(layout.columns.inner, 1));
  });
  if (problem.reduction == Reduction::kNone) return;
  total_loss(context, {params.workspace, samples, problem.reduction, params.loss,
                       divisor_of(problem, samples)});
}

}  // namespace hpc::probability
