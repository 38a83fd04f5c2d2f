// The tiles that are compiled, in the order of hpc_ops/conv/routes/portable/tiles.py.
#pragma once

#include "conv/implicit/image_kernel.cuh"
#include "conv/implicit/weight_kernel.cuh"

namespace hpc::conv::portable {

constexpr sm80::Cut kHalfImageTiles[] = {
    {32, 32, 128, 2, 1, 4, 4, 2, false},  {64, 64, 64, 2, 2, 2, 4, 2, false},
    {128, 16, 64, 4, 1, 1, 3, 4, false},  {128, 64, 32, 2, 2, 1, 4, 3, false},
    {128, 128, 32, 2, 2, 1, 4, 2, false}, {32, 32, 32, 2, 2, 1, 4, 6, false},
};
constexpr sm80::Cut kHalfWeightTiles[] = {
    {16, 64, 128, 1, 2, 4, 4, 2, false},
    {64, 64, 64, 2, 2, 2, 4, 2, false},
    {128, 128, 32, 2, 2, 1, 4, 2, false},
};
constexpr sm80::Cut kFloatTiles[] = {
    {32, 32, 32, 2, 2, 2, 6, 2, false},
    {64, 64, 32, 2, 2, 1, 4, 2, false},
    {128, 64, 32, 2, 2, 1, 4, 2, false},
};

template <class T, const auto& kTiles, class Body>
void with_tile(int tile, Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    dispatch_value<kIndex...>(
        tile, [&]<int kTile>() { body.template operator()<sm80::Shape<T, kTiles[kTile]>>(); });
  }(std::make_integer_sequence<int, std::size(kTiles)>());
}

template <auto kKernel, class S, class Job>
void launch_job(const Context& context, const Job& job) {
  const int cluster = job.params.plan.choice.cluster;
  require(cluster <= (S::kIsLarge ? 1 : sm80::kMaxCluster), "a cluster that the tile has room for");
  const int own_bytes = S::shared_bytes(job.depth()),
            inbox_bytes = cluster > 1 ? S::kInboxBytes : 0;
  launch<kKernel>(context, {job.blocks(), S::kThreads, own_bytes + inbox_bytes, cluster}, job,
                  own_bytes);
}

template <class T>
void Passes<T>::image(const Context& context, const ImageParams& params) {
  const auto run = [&]<class S>() {
    const ImageJob<S> job(params);
    if (!params.plan.is_in_place) return launch_job<image_kernel<S, false>, S>(context, job);
    // Only where the work is short enough for a copy of the weight to count.
    constexpr bool kIsCompiled = !S::kIsLarge && S::kRows == S::kColumns;
    require(kIsCompiled, "a small, square tile for a weight that is read in place");
    if constexpr (kIsCompiled) launch_job<image_kernel<S, true>, S>(context, job);
  };
  if constexpr (sizeof(sm80::Stored<T>) == 2) {
    with_tile<T, kHalfImageTiles>(params.plan.choice.tile, run);
  } else {
    with_tile<T, kFloatTiles>(params.plan.choice.tile, run);
  }
}

template <class T>
void Passes<T>::weight(const Context& context, const WeightParams& params) {
  const auto run = [&]<class S>() {
    launch_job<weight_kernel<S>, S>(context, WeightJob<S>(params));
  };
  if constexpr (sizeof(sm80::Stored<T>) == 2) {
    with_tile<T, kHalfWeightTiles>(params.plan.choice.tile, run);
  } else {
    with_tile<T, kFloatTiles>(params.plan.choice.tile, run);
  }
}

}  // namespace hpc::conv::portable
