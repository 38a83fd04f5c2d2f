// What every gated job has, whatever its tiles and however it loads x. `Job` derives from this.
#pragma once

#include "gemm/gated/sm90/epilogue.cuh"
#include "tile/sm90/block.cuh"

namespace hpc::sm90 {

template <class Job, class T, int kTileM, int kColumns>
class GatedJob : public BlockShape<T, kTileM, 2 * kColumns> {
  using Shape = BlockShape<T, kTileM, 2 * kColumns>;
  using JobEpilogue = GatedEpilogue<T, kColumns, Job>;

 public:
  using JobRing = Ring<Shape::kStageBytes>;
  static constexpr int kGateOffset = Shape::kABytes, kUpOffset = kGateOffset + kColumns * kBoxBytes;

  struct Scratch {
    GatedScratch warps[Shape::kConsumerWarps];
  };

  __device__ GatedJob(const GatedOutput& output, Scratch& scratch)
      : output_(output), scratch_(scratch) {}

  template <class Work, class Body>
  __device__ __forceinline__ void with_majors(const Work&, Body body) const {
    body.template operator()<true, true>();
  }

  __device__ __forceinline__ JobEpilogue epilogue(int warp) const {
    return {static_cast<const Job&>(*this), output_, scratch_.warps[warp], warp};
  }

  template <class Work>
  __device__ __forceinline__ void finish(const Work&, typename Shape::Sum& sum,
                                         JobEpilogue& epilogue, JobRing&) const {
    epilogue.capture(sum);
  }

 private:
  const GatedOutput& output_;
  Scratch& scratch_;
};

}  // namespace hpc::sm90
