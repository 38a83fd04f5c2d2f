// Groups of rows. The sum is the output's transpose: a group's own matrix lies along its rows, and
// a slice of the group along its columns, where wgmma can be as narrow as the slice is. So one
// kernel suits groups of any size, which the host does not know.
#pragma once

#include "gemm/grouped/sm90/job.cuh"
#include "gemm/grouped/sm90/rows_epilogue.cuh"

namespace hpc::sm90 {

template <class T, int kTileM, int kTileN>
class RowsJob : public GroupedJob<T, kTileM, kTileN> {
  using Base = GroupedJob<T, kTileM, kTileN>;
  using JobRing = Ring<Base::kStageBytes>;
  using Base::arguments_;
  using Base::queue_;

 public:
  static constexpr int kProducerWarps = 3;

  struct Shared {
    RowsScratch scratch[Base::kConsumerWarps];
    typename Base::Queue::Shared queue;
  };

  __device__ RowsJob(const GroupedArguments& arguments, Shared& shared)
      : Base(arguments, shared.queue), shared_(shared) {}

  __device__ __forceinline__ void prepare(int producer) {
    this->prepare_roles(producer, kProducerWarps);
  }

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer == 0 && cute::elect_one_sync()) load_matrices(ring);
    if (producer == 1 && cute::elect_one_sync()) load_slices(ring);
    if (producer == Base::kPlanner) plan_slices();
  }

  template <class Body>
  __device__ __forceinline__ void with_majors(const GroupedWork& work, Body body) const {
    const int width = __shfl_sync(kFullWarp, work.end - work.column, 0);
    with_flags(arguments_.first.k_major(), arguments_.second.k_major(),
               [&]<bool kAKMajor, bool kBKMajor>() {
                 with_width<kBKMajor ? kGranule : kSquareSide>(width, [&]<int kWidth>() {
                   body.template operator()<kAKMajor, kBKMajor, kWidth>();
                 });
               });
  }

  __device__ __forceinline__ RowsEpilogue<T, kTileN> epilogue(int warp) const {
    return {arguments_.product, shared_.scratch[warp], warp};
  }

  __device__ __forceinline__ void finish(const GroupedWork& work, const typename Base::Sum& sum,
                                         RowsEpilogue<T, kTileN>& epilogue, JobRing&) const {
    const GroupedProduct& product = arguments_.product;
    if (product.out_dtype != DType::kFp32) return epilogue.capture(sum);
    const bool is_transposed = product.cut == Cut::kColumns;
    const Fp32Target target{static_cast<float*>(product.out),
                            is_transposed ? product.m : 1,
                            is_transposed ? 1 : product.n,
                            product.n,
                            work.begin,
                            work.end};
    store_fp32(sum.values, target, work.row, work.column,
               [&](int feature) { return bias_of<float>(product, work.group, feature); });
  }

 private:
  static constexpr int kGranule = 32;

  // Calls body<kWidth>() for the least multiple of kStep that holds `width`.
  template <int kStep, int kLeast = kStep, int kMost = kTileN, class Body>
  static __device__ __forceinline__ void with_width(int width, Body body) {
    if constexpr (kLeast == kMost) {
      body.template operator()<kLeast>();
    } else {
      constexpr int kMiddle = (kLeast + kMost) / 2 / kStep * kStep;
      width <= kMiddle ? with_width<kStep, kLeast, kMiddle>(width, body)
                       : with_width<kStep, kMiddle + kStep, kMost>(width, body);
    }
  }

  __device__ __forceinline__ void plan_slices() {
    const GroupedProduct& product = arguments_.product;
    // Where rows lie along a dense side, loads and stores must start at a multiple of 16 bytes.
    const bool is_aligned = product.cut == Cut::kColumns || !arguments_.second.k_major();
    const int alignment = is_aligned ? kPackSize<T> : 1, patches = this->patches(product.n);
    GroupWalk walk(product.groups, product.fills_tail);
    this->plan([&](int patch, GroupedWork& work) {
      Slice slice;
      if (!find_slice<kTileN, kGranule>(walk, patch, patches, alignment, slice)) return false;
      const int steps = slice.group < product.groups.count ? ceil_div(product.k, kSquareSide) : 0;
      work = {slice.group, this->row_in(slice.column), slice.start, slice.begin, slice.end, steps};
      return true;
    });
  }

  __device__ __forceinline__ void load_matrices(JobRing& ring) {
    const TileSource& source = arguments_.first;
    const CacheHint hint =
        arguments_.tiling.reads_once ? CacheHint::EVICT_FIRST : CacheHint::EVICT_NORMAL;
    queue_.read_alone();
    ring.feed(*this, [&](const GroupedWork& work) {
      const auto loop = [&](auto load) { ring.fill(0, source.tile_bytes(), 0, work.steps, load); };
      source.template stream<kTileM>(work.group, work.row, {}, loop, hint);
    });
  }

  __device__ __forceinline__ void load_slices(JobRing& ring) {
    const TileSource& source = arguments_.second;
    const int chunk_rows = arguments_.tiling.chunk_rows;
    queue_.read_alone();
    ring.feed(*this, [&](const GroupedWork& work) {
      const int rows = work.end - work.column;
      const int bytes = ceil_div<unsigned>(rows, chunk_rows) * source.tile_bytes();
      source.template stream<kSquareSide>(0, work.column, this->second_share(), [&](auto load) {
        ring.fill(Base::kABytes, bytes, 0, work.steps, [&](char* tile, uint64_t* full, int k) {
#pragma unroll 1
          for (int row = 0; row < rows; row += chunk_rows) {
            load(tile + row * kBoxBytes, full, k, row);
          }
        });
      });
    });
  }

  Shared& shared_;
};

}  // namespace hpc::sm90
