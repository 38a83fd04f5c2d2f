// A list of products a @ b.T, each of its own size and layout. Their descriptions travel as kernel
// parameters, so a launch copies nothing and a CUDA graph holds all that it needs.
#pragma once

#include <algorithm>
#include <climits>
#include <span>
#include <vector>

#include "core/context.h"
#include "core/dtype.h"
#include "core/rows.h"

namespace hpc::list {

// Filled from their namesakes in hpc_ops/gemm/foreach/members.py. Strides count elements.
struct Order {
  int64_t stride;  // Along the dimension that is not dense.
  bool k_major;
};

struct Geometry {
  int m, n, k;  // Only k may be zero.
  Order a, b;
};

struct Member {
  void* out;  // Dense, and aligned to 16 bytes.
  const void* a;
  const void* b;
  Geometry geometry;
};

struct Params {
  std::vector<Member> members;
  DType dtype;
  bool is_tf32;
  int tile_m, tile_n;
  int most_blocks;
};

// Numbers the tiles of one launch, member after member.
template <int kCapacity>
struct TileIndex {
  int count = 0;
  int starts[kCapacity + 1];

  __host__ __device__ int tiles() const { return starts[count]; }

  __device__ __forceinline__ int member_of(int tile) const {
    int first = 0;
    for (int left = count; left > 1; left -= left / 2) {
      if (starts[first + left / 2] <= tile) first += left / 2;
    }
    return first;
  }
};

// Calls `launch(members, index)` for each run of members that one launch can describe. The deepest
// come first, so that the short tiles are left to even out the end.
template <int kCapacity, class Launch>
void in_launches(const Params& params, Launch launch) {
  std::vector<Member> members = params.members;
  std::ranges::stable_sort(members, std::greater{}, [](auto& member) { return member.geometry.k; });
  for (std::span<const Member> rest = members; !rest.empty();) {
    TileIndex<kCapacity> index{};
    for (; index.count < kCapacity && index.count < std::ssize(rest); ++index.count) {
      const Geometry& size = rest[index.count].geometry;
      const int64_t end = index.tiles() + int64_t{ceil_div(size.m, params.tile_m)} *
                                              ceil_div(size.n, params.tile_n);
      if (end > INT_MAX / 2) break;
      index.starts[index.count + 1] = end;
    }
    require(index.count > 0, "a product of fewer than 2^30 tiles");
    launch(rest.first(index.count), index);
    rest = rest.subspan(index.count);
  }
}

void multiply(const Context& context, const Params& params);
// Needs 16-bit factors that the copy engine can read, and no empty sum.
void multiply_sm90(const Context& context, const Params& params);

}  // namespace hpc::list
