// Top-k of long slices, through a tree of maxima.
//
// The k best values lie under the k best nodes of any level. So one pass at memory speed builds the
// tree, over the whole card, and one block then descends it, keeping k nodes of each level. The
// work does not depend on the values, so sorted or constant slices cost what random ones do. A
// slice that fits a block's registers needs no tree.
#include <algorithm>

#include "core/launch.cuh"
#include "core/rows.h"
#include "selection/block_select.cuh"
#include "selection/block_sort.cuh"
#include "selection/level.cuh"

namespace hpc {
namespace {

constexpr int kBuildThreads = 256;
constexpr int kMaxThreads = 1024;

// The leading bits that tell keys apart: sign, fp32's exponent and T's fraction.
template <class T>
constexpr int kKeyBits = std::is_same_v<T, bf16> ? 16 : (std::is_same_v<T, fp16> ? 19 : 32);

// Builds one level from the one below, which holds T. Neighbouring lanes share a node.
template <class T, int kLogKeys>
__global__ void __launch_bounds__(kBuildThreads, 6)
    topk_build_kernel(const __grid_constant__ BlockTopKParams params, int level) {
  constexpr bool kFromInput = !std::is_same_v<T, uint32_t>;
  const Slices& slices = params.problem.slices;
  const int log_lanes = params.shape.log_fan_out - kLogKeys;
  const int64_t size = level_size(params.shape, level);
  const int64_t job = (int64_t{blockIdx.x} * kBuildThreads + threadIdx.x) >> log_lanes;
  const int part = threadIdx.x & ((1 << log_lanes) - 1);
  // Where a slice is not dense, its neighbours in memory belong to the next slices.
  const bool across = kFromInput && slices.step != 1;
  const int64_t divisor = across ? slices.count : size;
  const int64_t major = job / divisor, minor = job - major * divisor;
  const int64_t slice = across ? minor : major, node = across ? major : minor;
  const bool active = job < slices.count * size;
  const auto children = [&] {
    if constexpr (kFromInput) {
      return input_level(params.problem, Slice<T>(params.problem, slice));
    } else {
      return stored_level(params, slice, level - 1);
    }
  }();
  await_prior_kernels();

  uint32_t best = kNoKey;
  const int64_t position = ((node << log_lanes) + part) << kLogKeys;
  if (active) best = children.template best<1 << kLogKeys>(children.index_at(position));
#pragma unroll 1
  for (int distance = 1; distance < 1 << log_lanes; distance *= 2) {
    best = max(best, __shfl_xor_sync(kFullWarp, best, distance));
  }
  if (active && part == 0) level_keys(params, slice, level)[node] = best;
}

// Winners take slots in index order, and are sorted by key and then by slot. The key of a 16-bit
// value leaves room for the slot in its word.
template <class T>
using Entry = std::conditional_t<sizeof(T) == 2, uint32_t, uint64_t>;
constexpr uint32_t kSlotMask = 1023;

template <class T>
__device__ __forceinline__ Entry<T> make_entry(uint32_t key, int slot) {
  return ((Entry<T>{key} << (8 * sizeof(Entry<T>) - 32)) | kSlotMask) ^ slot;
}

template <class T, int kItems>
__global__ void __launch_bounds__(kMaxThreads)
    topk_descend_kernel(const __grid_constant__ BlockTopKParams params) {
  __shared__ BlockSelect selector;
  extern __shared__ uint4 shared[];
  const TopK& problem = params.problem;
  const TreeShape& shape = params.shape;
  const Slice<T> slice(problem, blockIdx.x);
  uint32_t* winners = reinterpret_cast<uint32_t*>(shared);
  const BlockSort sorter(reinterpret_cast<Entry<T>*>(winners + whole_runs(problem.k)), problem.k);
  selector.prepare();
  __syncthreads();
  await_prior_kernels();

  const int own = threadIdx.x * kItems;
  int64_t first = own;
  bool active = own < level_size(shape, shape.levels);
  for (int level = shape.levels;; --level) {
    uint32_t keys[kItems];
    if (active && level > 0) {
      stored_level(params, blockIdx.x, level).load(first, keys);
    } else if (active) {
      const Level<T> input = input_level(problem, slice);
      first = input.index_at(first);
      input.load(first, keys);
    }
    selector.select(keys, active, problem.k, kKeyBits<T>, [&](int slot, int item) {
      winners[slot] = static_cast<uint32_t>(first) + item;
      sorter.entries()[slot] = make_entry<T>(keys[item], slot);
    });
    __syncthreads();
    if (level == 0) break;
    // The winners are in index order, so their children are too, which settles ties.
    const int parent = own >> shape.log_fan_out;
    active = parent < problem.k;
    if (active) {
      first =
          (int64_t{winners[parent]} << shape.log_fan_out) + (own - (parent << shape.log_fan_out));
    }
  }

  const Entry<T>* results = params.sorted ? sorter.sort() : sorter.entries();
#pragma unroll 1
  for (int rank = threadIdx.x; rank < problem.k; rank += blockDim.x) {
    slice.write(rank, winners[~results[rank] & kSlotMask]);
  }
}

template <class T>
void build_level(const Context& context, const BlockTopKParams& params, int level) {
  const int64_t nodes = params.problem.slices.count * level_size(params.shape, level);
  // A thread of a dense slice reads 64 bytes, if a node has that many.
  constexpr int kLogDenseKeys = sizeof(T) == 2 ? 5 : 4;
  const int log_fan_out = params.shape.log_fan_out;
  const int log_keys = params.problem.slices.step == 1 ? std::min(kLogDenseKeys, log_fan_out) : 4;
  const int64_t blocks = ceil_div(nodes << (log_fan_out - log_keys), kBuildThreads);
  dispatch_value<4, kLogDenseKeys>(log_keys, [&]<int kLogKeys>() {
    launch<topk_build_kernel<T, kLogKeys>>(context, {blocks, kBuildThreads}, params, level);
  });
}

}  // namespace

void topk_block(const Context& context, const BlockTopKParams& params) {
  const TopK& problem = params.problem;
  const int levels = params.shape.levels;
  dispatch_float(problem.dtype, [&]<class T>() {
    if (levels > 0) build_level<T>(context, params, 1);
    for (int level = 2; level <= levels; ++level) build_level<uint32_t>(context, params, level);
    dispatch_value<8, 16>(params.keys_per_thread, [&]<int kItems>() {
      const int shared_bytes = whole_runs(problem.k) * (sizeof(uint32_t) + 2 * sizeof(Entry<T>));
      launch<topk_descend_kernel<T, kItems>>(
          context, {problem.slices.count, params.threads, shared_bytes}, params);
    });
  });
}

}  // namespace hpc
