// A thread owns a run of channels at one position, in a few heads that share its table entries.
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

// Where a thread's first head and its table rows start, and how many heads remain from there.
template <class T, class Table>
struct Row {
  using Element = T;
  using Entry = Table;

  const T* input;
  T* output;
  const Table *cos, *sin;
  int heads;
};

// Owns kSize channels. It reads their partners, which a neighbour owns and so come from L1, and
// the tables kPiece channels at a time.
template <class T, class Table, int kRowHeads, int kSize, int kPiece>
struct OwnRun : Row<T, Table> {
  static constexpr int kHeads = kRowHeads, kChannels = kSize, kPieces = kSize / kPiece;

  __device__ __forceinline__ void rotate(const RopeParams& params, const HeadsLayout& own,
                                         int lane) const {
    const T* input = this->input;
    const int heads = this->heads;
    const int channel = lane * kSize;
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
      cosines[p] = cosines[p].load(this->cos + first * step(layout.cos.channel));
      sines[p] = sines[p].load(this->sin + sine * step(layout.sin.channel));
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
        T* address = this->output + h * own.second.head + channel * step(own.second.channel);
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

// Owns a pack and its partner, which doubles the bytes that its registers keep in flight.
template <class T, class Table, int kRowHeads>
struct BothHalves : Row<T, Table> {
  static constexpr int kHeads = kRowHeads, kSize = kPackSize<T>, kChannels = 2 * kSize;

  __device__ __forceinline__ void rotate(const RopeParams& params, const HeadsLayout& own,
                                         int lane) const {
    using Entries = Pack<Table, kSize>;
    const int low = lane * kSize, high = low + params.layout.rotated / 2;
    Pack<T> x[kHeads][2] = {};
#pragma unroll
    for (int h = 0; h < kHeads; ++h) {
      if (h > 0 && h >= this->heads) continue;
      x[h][0] = Pack<T>::load(this->input + h * own.input.head + low);
      x[h][1] = Pack<T>::load(this->input + h * own.input.head + high);
    }
    const Entries cos[2] = {Entries::load(this->cos + low), Entries::load(this->cos + high)};
    const Entries sin[2] = {Entries::load(this->sin + (params.transposed ? high : low)),
                            Entries::load(this->sin + (params.transposed ? low : high))};
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const float sign = params.transposed == (side == 0) ? 1.0f : -1.0f;
#pragma unroll
      for (int h = 0; h < kHeads; ++h) {
        const Pack<T> result = Pack<T>::from([&](int i) {
          return fmaf(x[h][side][i], cos[side][i], x[h][1 - side][i] * (sign * sin[side][i]));
        });
        T* address = this->output + h * own.second.head + (side ? high : low);
        if (h == 0 || h < this->heads) result.store(address);
      }
    }
  }
};

template <class Share, class T, class Table>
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
  const int head = (is_query ? chunk : chunk - grid.query_chunks) * Share::kHeads;
  const HeadsLayout own = is_query ? HeadsLayout(layout.q) : HeadsLayout(layout.k);
  const Row<T, Table> start{
      static_cast<const T*>(is_query ? params.q : params.k) +
          row_offset(own.input, batch, head, position),
      static_cast<T*>(is_query ? params.q_out : params.k_out) +
          row_offset(own.second, batch, head, position),
      static_cast<const Table*>(params.cos) + row_offset(layout.cos, batch, position),
      static_cast<const Table*>(params.sin) + row_offset(layout.sin, batch, position),
      own.count - head};
  await_prior_kernels();
  if (row < grid.rows) Share{start}.rotate(params, own, static_cast<int>(lane));
}

template <class Share>
void launch_rope(const Context& context, const RopeParams& params) {
  const auto& [access, heads_per_thread, threads, heads_inside] = params.walk;
  const RopeLayout& layout = params.layout;
  const int query_chunks = cutlass::ceil_div(layout.q.count, Share::kHeads);
  const int chunks = query_chunks + cutlass::ceil_div(layout.k.count, Share::kHeads);
  const int64_t rows = int64_t{layout.batch} * layout.length * chunks;
  if (rows == 0 || layout.depth == 0) return;
  require(rows <= INT_MAX, "fewer than 2^31 rows");
  const int lanes = layout.depth / Share::kChannels;
  const RopeGrid grid{static_cast<unsigned>(rows), query_chunks, static_cast<uint64_t>(lanes),
                      heads_inside ? chunks : layout.length, heads_inside ? layout.length : chunks};
  const LaunchShape shape{(rows * lanes - 1) / threads + 1, threads};
  launch<rope_kernel<Share, typename Share::Element, typename Share::Entry>>(context, shape, params,
                                                                             grid);
}

}  // namespace

void rope(const Context& context, const RopeParams& params) {
  dispatch_rope_dtypes(params.layout, [&]<class T, class Table>() {
    dispatch_value<1, 2, 4>(params.walk.heads_per_thread, [&]<int kHeads>() {
      constexpr int kSize = kPackSize<T>;
      switch (params.walk.access) {
        case RopeAccess::kElements:
          return launch_rope<OwnRun<T, Table, kHeads, 1, 1>>(context, params);
        case RopeAccess::kPairs:
          return launch_rope<OwnRun<T, Table, kHeads, kSize, 2>>(context, params);
        case RopeAccess::kPacks:
          return launch_rope<OwnRun<T, Table, kHeads, kSize, kSize>>(context, params);
        case RopeAccess::kHalves:
          return launch_rope<BothHalves<T, Table, kHeads>>(context, params);
      }
    });
  });
}

}  // namespace hpc
