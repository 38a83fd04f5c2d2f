// A list of products as a job of the pipelined kernel: one tile for each block.
#include "gemm/foreach/list.h"
#include "tile/sm80/kernel.cuh"

namespace hpc::list {
namespace {

using namespace sm80;

// So many descriptions fit in the 32 KB that a kernel's parameters may take.
constexpr int kCapacity = 424;

// Mirrored in hpc_ops/gemm/foreach/planning.py.
constexpr Cut kNarrowHalf{64, 64, 64, 2, 2, 2, 4, 2}, kWideHalf{64, 128, 32, 2, 2, 1, 4, 3};
constexpr Cut kTf32{64, 64, 32, 2, 2, 2, 4, 2}, kFloat{64, 64, 32, 2, 2, 1, 4, 3};

template <class S>
struct ListJob {
  TileIndex<kCapacity> index;
  Member members[kCapacity];

  template <class Body>
  __device__ __forceinline__ void for_each_tile(Body body) const {
    const int member = index.member_of(blockIdx.x);
    const auto& [out, a, b, size] = members[member];
    const unsigned own = blockIdx.x - index.starts[member];
    const unsigned across = ceil_div<unsigned>(size.n, S::kColumns), down = own / across;
    body(TileTask{.a = {a, size.a.stride, size.m, size.a.k_major},
                  .b = {b, size.b.stride, size.n, size.b.k_major},
                  .output = {out, size.n},
                  .row = static_cast<int>(down * S::kRows),
                  .column = static_cast<int>((own - down * across) * S::kColumns),
                  .first_k = 0,
                  .depth = size.k});
  }
};

template <class S>
void launch_list(const Context& context, const Params& params) {
  in_launches<kCapacity>(params, [&](std::span<const Member> members, const auto& index) {
    ListJob<S> job{index};
    std::ranges::copy(members, job.members);
    launch_pipelined<S>(context, index.tiles(), job, members[0].geometry.k);
  });
}

}  // namespace

void multiply(const Context& context, const Params& params) {
  if (params.is_tf32) return launch_list<Shape<tf32, kTf32>>(context, params);
  if (params.dtype == DType::kFp32) return launch_list<Shape<float, kFloat>>(context, params);
  dispatch_half(params.dtype, [&]<class T>() {
    if (params.tile_n == 64) return launch_list<Shape<T, kNarrowHalf>>(context, params);
    launch_list<Shape<T, kWideHalf>>(context, params);
  });
}

}  // namespace hpc::list
