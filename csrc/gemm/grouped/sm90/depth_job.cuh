// Groups along K. A stage at either end of a group also holds some of a neighbour, which may be
// NaN, so a fourth producer warp clears that in both factors before the stage counts as full.
#pragma once

#include "gemm/grouped/sm90/job.cuh"
#include "tile/sm90/epilogue.cuh"

namespace hpc::sm90 {

// Clears what lies outside [begin, end) of the stage's K, in a tile as the loader leaves it.
template <int kRows>
__device__ __forceinline__ void trim_tile(char* tile, bool k_major, int begin, int end) {
  using Words = Pack<uint32_t>;
  constexpr int kLinePacks = kBoxBytes / sizeof(Words), kWarpLines = kWarpSize / kLinePacks;
  const int lane = threadIdx.x % kWarpSize;
  const auto is_kept = [&](int k) { return k >= begin && k < end; };
  auto* packs = reinterpret_cast<Words*>(tile);
  if (!k_major) {
#pragma unroll 2
    for (int k = lane / kLinePacks; k < kSquareSide; k += kWarpLines) {
      if (is_kept(k)) continue;
#pragma unroll
      for (int first = 0; first < kRows; first += kSquareSide) {
        packs[(first + k) * kLinePacks + lane % kLinePacks] = {};
      }
    }
    return;
  }
#pragma unroll 1
  for (int k = 0; k < kSquareSide; k += 8) {
    if (is_kept(k) && is_kept(k + 7)) continue;
    Words* own = packs + lane * kLinePacks + (k / 8 ^ lane % 8);
    if (k >= end) {
#pragma unroll
      for (int line = 0; line < kRows; line += kWarpSize) own[line * kLinePacks] = {};
      continue;
    }
#pragma unroll 1
    for (int line = 0; line < kRows; line += 2 * kWarpSize) {
      Words pair[] = {own[line * kLinePacks], own[(line + kWarpSize) * kLinePacks]};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const int even = k + i % 4 * 2;
        pair[i / 4].words[i % 4] &=
            (is_kept(even) ? 0xffffu : 0) | (is_kept(even + 1) ? 0xffff0000u : 0);
      }
      own[line * kLinePacks] = pair[0];
      own[(line + kWarpSize) * kLinePacks] = pair[1];
    }
  }
}

template <class T, int kTileN>
struct DepthEpilogue : WarpEpilogue<T, kTileN> {
  using WarpEpilogue<T, kTileN>::WarpEpilogue;

  __device__ __forceinline__ void request_bias(const GroupedWork&) const {}

  // Two pieces a step, since a group may have fewer steps than a tile has pieces.
  template <Activation kKind>
  __device__ __forceinline__ void drain(int phase) {
    const auto piece_phase = [&](int i) { WarpEpilogue<T, kTileN>::template drain<kKind>(i); };
    if (phase % 2 == 0) return piece_phase(0);
    piece_phase(1);
    piece_phase(2);
    piece_phase(3);
  }

  __device__ __forceinline__ void aim_at(const GroupedWork& work) {
    WarpEpilogue<T, kTileN>::aim_at({.batch = work.group, .row = work.row, .column = work.column});
  }
};

template <class T, int kTileM, int kTileN>
class DepthJob : public GroupedJob<T, kTileM, kTileN> {
  using Base = GroupedJob<T, kTileM, kTileN>;
  using JobRing = Ring<Base::kStageBytes>;
  using Barrier = cutlass::arch::ClusterTransactionBarrier;
  using Base::arguments_;
  using Base::queue_;

 public:
  static constexpr int kProducerWarps = 4, kArrivals = 1;

  struct Shared {
    WarpScratch<kTileN> scratch[Base::kConsumerWarps];
    typename Base::Queue::Shared queue;
    uint64_t loaded[kMaxStages];
  };

  __device__ DepthJob(const GroupedArguments& arguments, Shared& shared)
      : Base(arguments, shared.queue), shared_(shared) {}

  __device__ __forceinline__ void prepare(int producer) {
    this->prepare_roles(producer, kProducerWarps);
    if (producer == kTrimmer && cute::elect_one_sync()) {
#pragma unroll
      for (uint64_t& barrier : shared_.loaded) Barrier::init(&barrier, 2);
      cutlass::arch::fence_barrier_init();
    }
  }

  __device__ __forceinline__ void produce(int producer, JobRing& ring) {
    if (producer == 0 && cute::elect_one_sync()) load_factor<true>(ring);
    if (producer == 1 && cute::elect_one_sync()) load_factor<false>(ring);
    if (producer == Base::kPlanner) plan_tiles();
    if (producer == kTrimmer) trim(ring);
  }

  template <class Body>
  __device__ __forceinline__ void with_majors(const GroupedWork&, Body body) const {
    with_flags(arguments_.first.k_major(), arguments_.second.k_major(), body);
  }

  __device__ __forceinline__ DepthEpilogue<T, kTileN> epilogue(int warp) const {
    return {plain_, size_, shared_.scratch[warp], warp};
  }

  __device__ __forceinline__ void finish(const GroupedWork& work, const typename Base::Sum& sum,
                                         DepthEpilogue<T, kTileN>& epilogue, JobRing&) const {
    if (arguments_.product.out_dtype != DType::kFp32) return epilogue.capture(sum);
    float* out = static_cast<float*>(plain_.out) + int64_t{work.group} * size_.m * size_.n;
    store_fp32(sum.values, {out, size_.n, 1, size_.m, 0, size_.n}, work.row, work.column,
               [](int) { return 0.0f; });
  }

 private:
  static constexpr int kTrimmer = 3;

  // Along a dense side, loads must start at a multiple of 16 bytes.
  __device__ __forceinline__ int first_k(int begin) const {
    const bool is_dense = arguments_.first.k_major() || arguments_.second.k_major();
    return is_dense ? begin & -kPackSize<T> : begin;
  }

  __device__ __forceinline__ void plan_tiles() {
    const int rows = this->patches(size_.m), columns = ceil_div(size_.n, kTileN);
    GroupWalk walk(arguments_.product.groups, false);
    this->plan([&](int patch, GroupedWork& work) {
      Group group;
      GridPlace place;
      if (!find_in_grids(walk, patch, rows, columns, group, place)) return false;
      const auto [index, begin, end, first_slice] = group;
      const int steps = begin < end ? ceil_div(end - first_k(begin), kSquareSide) : 0;
      work = {index, this->row_in(place.row), place.column * kTileN, begin, end, steps};
      return true;
    });
  }

  template <bool kIsFirst>
  __device__ __forceinline__ void load_factor(JobRing& ring) {
    const TileSource& source = kIsFirst ? arguments_.first : arguments_.second;
    const Share share = kIsFirst ? Share{} : this->second_share();
    queue_.read_alone();
    ring.feed(*this, [&](const GroupedWork& work) {
      const int row = kIsFirst ? work.row : work.column;
      source.template stream<kIsFirst ? kTileM : kTileN>(0, row, share, [&](auto load) {
#pragma unroll 1
        for (int step = 0; step < work.steps; ++step, ring.advance()) {
          uint64_t* loaded = &shared_.loaded[ring.stage()];
          ring.await_empty();
          Barrier::arrive_and_expect_tx(loaded, source.tile_bytes());
          load(ring.memory() + (kIsFirst ? 0 : Base::kABytes), loaded,
               first_k(work.begin) + step * kSquareSide);
        }
      });
    });
  }

  __device__ __forceinline__ void trim(JobRing& ring) {
    ring.feed(*this, [&](const GroupedWork& work) {
#pragma unroll 1
      for (int step = 0; step < work.steps; ++step, ring.advance()) {
        const int k = first_k(work.begin) + step * kSquareSide;
        const int begin = work.begin - k, end = work.end - k;
        Barrier::wait(&shared_.loaded[ring.stage()], ring.phase());
        if (begin > 0 || end < kSquareSide) {
          trim_tile<kTileM>(ring.memory(), arguments_.first.k_major(), begin, end);
          trim_tile<kTileN>(ring.memory() + Base::kABytes, arguments_.second.k_major(), begin, end);
          cutlass::arch::fence_view_async_shared();
        }
        __syncwarp();
        if (cute::elect_one_sync()) Barrier::arrive(ring.full_barrier());
      }
    });
  }

  Shared& shared_;
  const Epilogue plain_{.out = arguments_.product.out, .alpha = 1.0f};
  const ProductSize size_{arguments_.product.groups.count, arguments_.product.m,
                          arguments_.product.n, arguments_.product.k};
};

}  // namespace hpc::sm90
