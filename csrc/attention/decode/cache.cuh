// Finds, reads and writes the rows of a cache. No length or page number leads outside it.
#pragma once

#include "attention/decode/job.cuh"
#include "attention/sequence.cuh"
#include "tile/sm80/instructions.cuh"

namespace hpc::attention::decode {

// A fresh read passes L1 by. Before await_prior_kernels() it is a guess, and leaves nothing stale.
template <bool kIsFresh>
__device__ __forceinline__ int read(const int* address) {
  if constexpr (!kIsFresh) return *address;
  int number;
  asm volatile("ld.relaxed.gpu.global.b32 %0, [%1];" : "=r"(number) : "l"(address) : "memory");
  return number;
}

// As it is stored. Nothing waits for the load until `keys` is called.
struct Length {
  int low, high;

  template <bool kIsFresh>
  static __device__ __forceinline__ Length of(const DecodeCall& call, int batch) {
    const Lengths& lengths = call.cache.lengths;
    if (!lengths.data) return {call.size.keys, 0};
    const int* words =
        static_cast<const int*>(lengths.data) + (batch * lengths.stride << lengths.is_int64);
    return {read<kIsFresh>(words), lengths.is_int64 ? read<kIsFresh>(words + 1) : 0};
  }

  __device__ __forceinline__ int keys(const DecodeCall& call) const {
    if ((call.cache.lengths.is_int64 ? high : low) < 0) return 0;
    return min(high ? ~0u : static_cast<unsigned>(low), static_cast<unsigned>(call.size.keys));
  }
};

__device__ __forceinline__ int cached_keys(const DecodeCall& call, int batch) {
  return Length::of<false>(call, batch).keys(call);
}

struct Slot {
  int page, row;

  // The key is below the capacity.
  template <bool kIsFresh = false>
  static __device__ __forceinline__ Slot of(const Job& job, int batch, int key) {
    const Paging& paging = job.call.cache.paging;
    if (!paging.table) return {batch, key};
    const int entry = key / job.by_page_size;
    return {
        read<kIsFresh>(paging.table + batch * paging.batch_stride + entry * paging.entry_stride),
        key - entry * paging.page_size};
  }

  __device__ __forceinline__ bool exists(const Paging& paging) const {
    return static_cast<unsigned>(page) < static_cast<unsigned>(paging.pages);
  }
};

// Rows in shared memory. The padding spreads a column over the banks.
template <class T, int kDepth>
struct Staged {
  static constexpr int kPacks = kDepth / kPackSize<T>, kPitch = (kPacks + 1) * sm80::kPackBytes;
  static constexpr int kQueryBytes = kTileRows * kPitch;
  // A stage is a step's keys, and then its values.
  static constexpr int kSideBytes = kStepKeys * kPitch, kStageBytes = 2 * kSideBytes;
};

template <class T>
using Bits = std::conditional_t<sizeof(T) == 2, uint16_t, uint32_t>;

// Brings one warp's steps of one key head into shared memory, in order. Keys outside `wanted`
// become zeros, whatever their slots hold. Appended keys are read from where they came, so that
// nobody waits for their way into the cache.
template <class T, int kDepth>
class StepLoader {
  using Layout = Staged<T, kDepth>;
  // Eight lanes read 128 bytes of a row.
  static constexpr int kRowLanes = 8, kRowsAtOnce = kWarpSize / kRowLanes;

 public:
  __device__ __forceinline__ StepLoader(const Job& job, int batch, int head, int cached,
                                        Range wanted, int first_key, int stride)
      : job_(job),
        batch_(batch),
        head_(head),
        cached_(cached),
        wanted_(wanted),
        key_(first_key),
        stride_(stride) {}

  __device__ __forceinline__ void start() { look_up(); }

  // Does nothing past the last step.
  __device__ __forceinline__ void load_next(char* stage) {
    if (key_ < wanted_.end) {
      const Cache& cache = job_.call.cache;
      const bool is_plain = cache.k.is_packed && cache.v.is_packed && key_ >= wanted_.begin &&
                            slot_.row + kStepKeys <= cache.paging.page_size &&
                            slot_.exists(cache.paging) && !has_appended();
      stage += own_row() * Layout::kPitch + own_pack() * sm80::kPackBytes;
      if (is_plain) {
        load_plain(cache.k, stage);
        load_plain(cache.v, stage + Layout::kSideBytes);
      } else {
        load_by_rows(stage);
      }
      key_ += stride_;
      look_up();
    }
  }

 private:
  static __device__ __forceinline__ int own_row() { return threadIdx.x % kWarpSize / kRowLanes; }
  static __device__ __forceinline__ int own_pack() { return threadIdx.x % kRowLanes; }

  __device__ __forceinline__ bool has_appended() const {
    return min(key_ + kStepKeys, wanted_.end) > cached_;
  }

  // A step early, which hides the table's latency.
  __device__ __forceinline__ void look_up() {
    slot_ = key_ < min(cached_, wanted_.end) ? Slot::of(job_, batch_, key_) : Slot{};
  }

  __device__ __forceinline__ void load_plain(const CacheSide& side, char* target) const {
    const int column = own_pack() * kPackSize<T>;
    const T* source = side.planes.row<T>(slot_.page, head_, slot_.row + own_row()) + column;
    const uint32_t address = sm80::shared_address(target);
#pragma unroll
    for (int row = 0; row < kStepKeys; row += kRowsAtOnce) {
      const bool is_wanted = key_ + own_row() + row < wanted_.end;
#pragma unroll
      for (int pack = 0; pack < Layout::kPacks; pack += kRowLanes) {
        sm80::copy_pack(address + row * Layout::kPitch + pack * sm80::kPackBytes,
                        source + pack * kPackSize<T>,
                        is_wanted && column + pack * kPackSize<T> < side.depth);
      }
      source += kRowsAtOnce * side.planes.row_stride;
    }
  }

  __device__ __forceinline__ void load_by_rows(char* target) const {
    const Cache& cache = job_.call.cache;
#pragma unroll 1
    for (int row = own_row(); row < kStepKeys; row += kRowsAtOnce) {
      const int key = key_ + row;
      const bool is_wanted = key >= wanted_.begin && key < wanted_.end, is_new = key >= cached_;
      Slot slot{slot_.page, slot_.row + row};
      if (is_wanted && !is_new && slot.row >= cache.paging.page_size) {
        slot = Slot::of(job_, batch_, key);
      }
      const bool is_lost = is_wanted && !is_new && !slot.exists(cache.paging);
      const auto load = [&](const CacheSide& side, const Heads& appended, char* line, bool as_nan) {
        const T* source = is_new ? appended.row<T>(batch_, head_, key - cached_)
                                 : side.planes.row<T>(slot.page, head_, slot.row);
        const int depth = is_wanted && !is_lost ? side.depth : 0;
        if ((is_new || side.is_packed) && !as_nan) {
          load_packs(line, source, depth);
        } else {
          load_elements(line, source, side.depth_stride, depth, as_nan ? ~0u : 0u);
        }
      };
      // A key on a page that does not exist is NaN, which shows in each query that sees it.
      load(cache.k, job_.call.appended.k, target, is_lost);
      load(cache.v, job_.call.appended.v, target + Layout::kSideBytes, false);
      target += kRowsAtOnce * Layout::kPitch;
    }
  }

  static __device__ __forceinline__ void load_packs(char* target, const T* row, int depth) {
#pragma unroll
    for (int pack = 0; pack < Layout::kPacks; pack += kRowLanes) {
      const int column = (own_pack() + pack) * kPackSize<T>;
      sm80::copy_pack(sm80::shared_address(target) + pack * sm80::kPackBytes, row + column,
                      column < depth);
    }
  }

  static __device__ __forceinline__ void load_elements(char* target, const T* row, int64_t stride,
                                                       int depth, Bits<T> filler) {
#pragma unroll 1
    for (int pack = 0; pack < Layout::kPacks; pack += kRowLanes) {
      const int column = (own_pack() + pack) * kPackSize<T>;
      const Bits<T>* source = reinterpret_cast<const Bits<T>*>(row) + column * stride;
      Bits<T> values[kPackSize<T>];
#pragma unroll
      for (int i = 0; i < kPackSize<T>; ++i, source += stride) {
        values[i] = column + i < depth ? *source : filler;
      }
      *reinterpret_cast<uint4*>(target + pack * sm80::kPackBytes) = bits_as<uint4>(values);
    }
  }

  const Job& job_;
  int batch_, head_, cached_;
  Range wanted_;
  int key_, stride_;
  Slot slot_;
};

template <class T>
__device__ __forceinline__ void store_pack(const CacheSide& side, Slot slot, int head, int column,
                                           const T* source) {
  T* target = side.planes.row<T>(slot.page, head, slot.row) + column * side.depth_stride;
  if (side.is_packed) return Pack<T>::load(source).store(target);
#pragma unroll 1
  for (int i = 0; i < min(kPackSize<T>, side.depth - column); ++i) {
    target[i * side.depth_stride] = source[i];
  }
}

// For `threads` threads, in whole warps. A key that has no slot is dropped.
template <class T>
__device__ __forceinline__ void store_appended(const Job& job, unsigned thread, unsigned threads) {
  constexpr int kRowLanes = 16;
  const DecodeCall& call = job.call;
  const Cache& cache = call.cache;
  const Appended& appended = call.appended;
  const unsigned rows = call.size.batch * call.size.kv_heads * appended.count;
  for (unsigned row = thread / kRowLanes; row < rows; row += threads / kRowLanes) {
    const unsigned token = row / job.by_kv_heads, head = row - token * call.size.kv_heads;
    const int batch = token / appended.count, index = token % appended.count;
    const int key = cached_keys(call, batch) + index;
    if (key >= call.size.keys) continue;
    const Slot slot = Slot::of(job, batch, key);
    if (!slot.exists(cache.paging)) continue;
    // Half of the lanes take the key, and half the value.
    const bool is_value = threadIdx.x % kRowLanes >= kRowLanes / 2;
    const CacheSide& side = is_value ? cache.v : cache.k;
    const T* source = (is_value ? appended.v : appended.k).template row<T>(batch, head, index);
#pragma unroll 1
    for (int column = threadIdx.x % (kRowLanes / 2) * kPackSize<T>; column < side.depth;
         column += kRowLanes / 2 * kPackSize<T>) {
      store_pack(side, slot, head, column, source + column);
    }
  }
}

}  // namespace hpc::attention::decode
