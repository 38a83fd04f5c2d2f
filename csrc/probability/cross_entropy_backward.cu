#include "probability/loss.cuh"

namespace hpc::probability {
namespace {

// scale * (mass * softmax(x) - coefficient), rounded once, so that a scaled loss keeps small
// values.
template <class T, class Probability>
struct LossGradient : Operands<T, Probability, T> {
  using Statistic = Absent;
  struct Finisher {
    float max;
    float mass_per_sum;
    float scale;
    int label;
    float label_coefficient;
  };

  LossProblem problem;
  AnyFloats grad;
  const float* divisor;

  __device__ bool variant() const { return is_dense(problem) && problem.weight.data; }

  __device__ Finisher finisher(Absent, int64_t sample) const {
    const Summary summary = problem.summaries[sample];
    const int64_t label = problem.labels ? problem.labels[sample] : -1;
    const float scale = read(grad, problem.reduction == Reduction::kNone ? sample : 0) / *divisor;
    Finisher finisher{summary.max, summary.mass_per_sum, scale, -1, 0};
    if (problem.labels && label == problem.ignore_index) {
      finisher.scale = 0;
    } else if (is_class(problem, label)) {
      finisher.label = static_cast<int>(label);
      finisher.label_coefficient = problem.kept * weight_of(problem, label);
    }
    return finisher;
  }

  template <bool kWeighted>
  __device__ float finish(const Finisher& sample, float x, float probability, int index) const {
    float coefficient = dense_coefficient<kWeighted>(problem, probability, index);
    if (index == sample.label) coefficient += sample.label_coefficient;
    return sample.scale * fmaf(exp_below(x, sample.max), sample.mass_per_sum, -coefficient);
  }
};

}  // namespace

void cross_entropy_backward(const Context& context, const CrossEntropyBackwardParams& params) {
  const LossProblem& problem = params.problem;
  dispatch_loss(problem, [&]<class T, class Probability, bool>() {
    const LossGradient<T, Probability> operation{{problem.x, problem.probabilities, params.grad_x},
                                                 problem,
                                                 params.grad,
                                                 divisor_of(problem, params.layout.samples())};
    run<4>(context, operation, params.layout, nullptr);
  });
}

}  // namespace hpc::probability
