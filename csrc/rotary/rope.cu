// A thread owns a run of channels at one position, in a few heads that share its table entries.
// It also loads their partners, which a neighbour owns and so cost no further traffic beyond L1.
#include <cutlass/fast_math.h>

#include "core/launch.cuh"
#include "device/pack.cuh"
#include "rotary/channels.cuh"

namespace hpc {
namespace {

constexpr int kMostThreads = 512;

// A row is a sample, a position and a chunk of heads; the keys' chunks follow the queries'.
struct RopeGrid {
  unsigned rows;
  int query_chunks;
  cutlass::FastDivmodU64 lanes;
  cutlass::FastDivmod inner, outer;
};

// Rotates kSize channels of kHeads heads. Partners and tables are read kPiece channels at a time.
template <class T, class Table, int kSize, int kPiece, int kHeads>
struct Rotation {
  static constexpr int kPieces = kSize / kPiece;

  const T* input;
  T* output;
  const Table *cos, *sin;
  int heads;

  __device__ __forceinline__ void apply(const RopeParams& params, const HeadsLayout& own,
                                        int channel) const {
    const RopeLayout& layout = params.layout;
    const auto step = [](int64_t stride) { return kSize == 1 ? stride : 1; };
    const int64_t input_step = step(own.input.channel);
    // Interleaved pieces hold whole pairs.
    const bool swaps = kPiece > 1 && layout.interleaved;

    Pack<T, kSize> x[kHeads] = {};
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h < heads) x[h] = x[h].load(input + h * own.input.head + channel * input_step);
    }
    Pack<T, kPiece> partners[kHeads][kPieces] = {};
    Pack<Table, kPiece> cosines[kPieces] = {}, sines[kPieces] = {};
    float signs[kPieces];
#pragma unroll
    for (int p = 0; p < kPieces; ++p) {
      const int first = channel + p * kPiece;
      const Partner partner = partner_of(first, layout.rotated, layout.interleaved);
      signs[p] = params.transposed ? -partner.sign : partner.sign;
      if (first >= layout.rotated) continue;
      const int sine = params.transposed && !swaps ? partner.channel : first;
      cosines[p] = cosines[p].load(cos + first * step(layout.cos.channel));
      sines[p] = sines[p].load(sin + sine * step(layout.sin.channel));
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const T* address = input + h * own.input.head + partner.channel * input_step;
        if (h < heads && !swaps) partners[h][p] = partners[h][p].load(address);
      }
    }

    const auto store = [&](auto turned) {
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const auto result = Pack<T, kSize>::from([&](int i) {
          const int p = i / kPiece, j = i % kPiece;
          const bool turns = channel + p * kPiece < layout.rotated;
          return turns ? fmaf(x[h][i], cosines[p][j], turned(h, p, j)) : x[h][i];
        });
        T* address = output + h * own.second.head + channel * step(own.second.channel);
        if (h < heads) result.store(address);
      }
    };
    if (!swaps) {
      store([&](int h, int p, int j) { return partners[h][p][j] * (signs[p] * sines[p][j]); });
    } else if constexpr (kPiece > 1) {
      store([&](int h, int p, int j) {
        const float sine = signs[p] * (params.transposed ? sines[p][j ^ 1] : sines[p][j]);
        return x[h][p * kPiece + (j ^ 1)] * (j % 2 ? -sine : sine);
      });
    }
  }
};

template <class T, class Table, int kSize, int kPiece, int kHeads>
__global__ __launch_bounds__(kMostThreads) void rope_kernel(const RopeParams params,
                                                            const RopeGrid grid) {
  const RopeLayout& layout = params.layout;
  uint64_t lane;
  int inner, outer;
  const unsigned row = grid.lanes.divmod(lane, uint64_t{blockIdx.x} * blockDim.x + threadIdx.x);
  const int batch = grid.outer.divmod(outer, grid.inner.divmod(inner, row));
  const int position = params.walk.heads_inside ? outer : inner;
  const int chunk = params.walk.heads_inside ? inner : outer;
  const bool is_query = chunk < grid.query_chunks;
  const int head = (is_query ? chunk : chunk - grid.query_chunks) * kHeads;
  const HeadsLayout own = is_query ? HeadsLayout(layout.q) : HeadsLayout(layout.k);
  const Rotation<T, Table, kSize, kPiece, kHeads> rotation{
      static_cast<const T*>(is_query ? params.q : params.k) +
          row_offset(own.input, batch, head, position),
      static_cast<T*>(is_query ? params.q_out : params.k_out) +
          row_offset(own.second, batch, head, position),
      static_cast<const Table*>(params.cos) + row_offset(layout.cos, batch, position),
      static_cast<const Table*>(params.sin) + row_offset(layout.sin, batch, position),
      own.count - head};
  await_prior_kernels();
  if (row < grid.rows) rotation.apply(params, own, static_cast<int>(lane) * kSize);
}

template <class T, class Table, int kSize, int kPiece, int kHeads>
void launch_rope(const Context& context, const RopeParams& params) {
  const auto& [access, heads_per_thread, threads, heads_inside] = params.walk;
  const RopeLayout& layout = params.layout;
  const int query_chunks = cutlass::ceil_div(layout.q.count, kHeads);
  const int chunks = query_chunks + cutlass::ceil_div(layout.k.count, kHeads);
  const int64_t rows = int64_t{layout.batch} * layout.length * chunks;
  if (rows == 0 || layout.depth == 0) return;
  require(rows <= INT_MAX, "fewer than 2^31 rows");
  const int lanes = layout.depth / kSize;
  const RopeGrid grid{static_cast<unsigned>(rows), query_chunks, static_cast<uint64_t>(lanes),
                      heads_inside ? chunks : layout.length, heads_inside ? layout.length : chunks};
  const LaunchShape shape{(rows * lanes - 1) / threads + 1, threads};
  launch<rope_kernel<T, Table, kSize, kPiece, kHeads>>(context, shape, params, grid);
}

template <class T, class Table, int kSize, int kPiece>
void launch_access(const Context& context, const RopeParams& params) {
  dispatch_value<1, kSize == 1 ? 4 : 2>(params.walk.heads_per_thread, [&]<int kHeads>() {
    launch_rope<T, Table, kSize, kPiece, kHeads>(context, params);
  });
}

}  // namespace

void rope(const Context& context, const RopeParams& params) {
  dispatch_rope_dtypes(params.layout, [&]<class T, class Table>() {
    switch (params.walk.access) {
      case RopeAccess::kElements:
        return launch_access<T, Table, 1, 1>(context, params);
      case RopeAccess::kPairs:
        return launch_access<T, Table, kPackSize<T>, 2>(context, params);
      case RopeAccess::kPacks:
        return launch_access<T, Table, kPackSize<T>, kPackSize<T>>(context, params);
    }
  });
}

}  // namespace hpc
