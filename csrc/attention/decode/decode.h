// Attention of a few queries to a cache. Filled from hpc_ops/attention/decoding/launches.py.
#pragma once

#include "attention/params.h"
#include "core/context.h"

namespace hpc::attention::decode {

// A warp takes kStepKeys keys at a time, for a tile of rows. The rows of one key head are its
// group's heads for the first query, then for the second, and so on.
constexpr int kTileRows = 16, kStepKeys = 16;

// [page, head, slot, depth], in any layout.
struct CacheSide {
  Planes planes;
  int64_t depth_stride;
  int depth;
  bool is_packed;  // Whether its rows are dense, whole and aligned packs.
};

// Nobody has checked the numbers in this or in `Lengths`.
struct Paging {
  const int* table;  // [batch, entry]. If null, each sequence has one page, of its own number.
  int64_t batch_stride, entry_stride;
  int pages, page_size;
};

struct Lengths {
  const void* data;  // If null, the cache is full.
  int64_t stride;
  bool is_int64;
};

struct Cache {
  CacheSide k, v;
  Paging paging;
  Lengths lengths;
};

// Keys that follow the cached ones.
struct Appended {
  Heads k, v;
  int count;
};

struct DecodeCall {
  Heads q, out;
  float* lse;
  Cache cache;
  Appended appended;
  AttentionSize size;  // `keys` is the capacity, which may be zero.
  Scoring scoring;     // Has neither a mask nor dropout.
  DType dtype;
};

// Each tile of rows has `hands` blocks, which share all sequences and key heads (see shares.cuh),
// and `mergers` more, which put together the key heads that were cut. Without those, the hands do.
struct DecodeShape {
  int depth, warps, stages, shared_bytes, row_tiles, hands, mergers;
  int start_cost;  // Of a key head, in rounds.
  int team;        // For the team kernel: the hands of each key head.
  int prefetched;  // For the streamed kernel: the rounds asked of L2 while the prior kernel ends.
};

// Never cleared: what was written is known by the random token in it, which its reader erases.
struct Workspace {
  void* parts;  // Two for each hand.
  int64_t token;
};

struct DecodeParams {
  DecodeCall call;
  DecodeShape shape;
  Workspace workspace;
};

// Compiled once for each type, in a file of that name. Only the first has mergers.
template <class T>
void decode_as(const Context& context, const DecodeParams& params);
template <class T>
void decode_in_teams_as(const Context& context, const DecodeParams& params);
template <class T>
void decode_streamed_as(const Context& context, const DecodeParams& params);

}  // namespace hpc::attention::decode
