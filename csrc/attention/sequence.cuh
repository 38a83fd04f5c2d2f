// One sequence of a batch, packed or not, and which of its keys and queries see each other.
#pragma once

#include "attention/params.h"

namespace hpc::attention {

struct Range {
  int begin, end;  // Empty if end <= begin.
};

struct Sequence {
  int batch;  // Zero if packed.
  int query_start, queries, key_start, keys;

  static __device__ __forceinline__ Sequence whole(const AttentionSize& size, int batch) {
    return {batch, 0, size.queries, 0, size.keys};
  }

  // Indices -1 and size.batch give the tokens before and after all sequences, which must then be
  // taken to see nothing. Whatever the offsets, the result lies inside the tensors.
  static __device__ __forceinline__ Sequence packed(const AttentionSize& size,
                                                    const Offsets& offsets, int index) {
    const auto span = [&](const int* starts, int tokens) {
      const int begin = index < 0 ? 0 : min(max(starts[index], 0), tokens);
      const int end = index == size.batch ? tokens : min(max(starts[index + 1], begin), tokens);
      return Range{begin, end};
    };
    const Range queries = span(offsets.queries, size.queries), keys = span(offsets.keys, size.keys);
    return {0, queries.begin, queries.end - queries.begin, keys.begin, keys.end - keys.begin};
  }

  __device__ __forceinline__ int diagonal(const Band& band) const {
    return band.bottom_right ? keys - queries : 0;
  }

  // The keys that some query from `first` to `last` sees. Swapped, those that all of them see.
  __device__ __forceinline__ Range keys_seen(const Band& band, int first, int last) const {
    return {max(first + diagonal(band) - band.left, 0),
            min(last + diagonal(band) + band.right + 1, keys)};
  }

  // Likewise, the queries that see some key from `first` to `last`.
  __device__ __forceinline__ Range queries_seeing(const Band& band, int first, int last) const {
    return {max(first - diagonal(band) - band.right, 0),
            min(last - diagonal(band) + band.left + 1, queries)};
  }

  // Into `lse`, and whatever is laid out like it.
  __device__ __forceinline__ int64_t statistic(const AttentionSize& size, int head, int row) const {
    return (int64_t{batch} * size.heads + head) * size.queries + query_start + row;
  }
};

}  // namespace hpc::attention
