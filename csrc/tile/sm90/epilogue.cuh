// An epilogue that hides behind the next tile's products. `capture` only rounds a finished sum
// into half as many registers. Each later step drains a piece of 8 rows by 64 columns, between its
// own instructions, and `flush` does the rest. A warp handles its own 16 rows, alone.
//
// Ragged rows, which are not whole packs, are shifted to the packs that memory has. Their pieces go
// along a row so that a pack can begin in the one before, and a tile's ends go element by element.
// Such stores are slow where L2 lacks the line, so tiles may overlap by a pack instead.
#pragma once

#include <cute/arch/copy_sm75.hpp>

#include "device/unaligned.cuh"
#include "tile/output.cuh"
#include "tile/scheduler.cuh"
#include "tile/sm90/held_sum.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::sm90 {

template <int kTileN>
struct WarpScratch {
  StagedPiece staged;
  cute::uint128_t carried[kPieceRows];  // The last pack of each row of the piece before.
  cute::uint128_t bias[whole_squares(kTileN) / 8];
};

template <class T, int kTileN>
class WarpEpilogue {
  using Sum = Accumulator<T, kTileN>;

 public:
  static constexpr int kPieces = HeldSum<kTileN>::kPieces;

  __device__ WarpEpilogue(const Epilogue& params, const ProductSize& size,
                          WarpScratch<kTileN>& scratch, int warp, bool tiles_overlap = false)
      : params_(params),
        size_(size),
        scratch_(scratch),
        first_row_(warp * kWarpRows),
        tiles_overlap_(tiles_overlap) {}

  // Once the previous tile is drained.
  __device__ __forceinline__ void aim_at(const Work& work) {
    const int row = first_row_ + lane() / 8;
    const int columns = size_.n - work.column;
    has_head_ = !tiles_overlap_ || work.column + work.skipped_columns == 0;
    has_tail_ = !tiles_overlap_ || columns <= kTileN;
    window_ = {(int64_t{work.batch} * size_.m + work.row + row) * size_.n + work.column,
               OutputWindow::mask_of(work.skipped_rows - row, size_.m - work.row - row),
               work.skipped_columns, has_tail_ ? min(columns, kTileN) : kTileN - 1};
    if (has_whole_packs()) {
      whole_packs_ = packs_inside(kOwnRows, pack_column(0, false));
    } else {
      prefetch_ends();
      whole_packs_ = packs_inside(kOwnRows & 0x0f0f, pack_column(0, true)) |
                     packs_inside(kOwnRows & 0xf0f0, pack_column(1, true));
    }
  }

  // Whether the warp has none of the tile's rows to store.
  __device__ __forceinline__ bool is_idle() const {
    return !__any_sync(kFullWarp, window_.row_mask & kOwnRows);
  }

  // Before the tile's main loop, which hides the latency.
  __device__ __forceinline__ void request_bias(const Work& work) {
    reread_thread();
    __syncwarp();
    if (!params_.bias || work.partial >= 0 || lane() >= kTileN / 8) return;
    const int column = work.column + 8 * lane();
    const int bytes = sizeof(T) * min(max(size_.n - column, 0), 8);
    const T* source = static_cast<const T*>(params_.bias) + (bytes ? column : 0);
    asm volatile("cp.async.ca.shared.global [%0], [%1], 16, %2;" ::"r"(
                     cute::cast_smem_ptr_to_uint(&scratch_.bias[lane()])),
                 "l"(source), "r"(bytes)
                 : "memory");
  }

  // Before `add_residual`, after which `capture` could no longer do it.
  __device__ __forceinline__ void scale(Sum& sum) const {
    if (params_.alpha == 1.0f) return;
#pragma unroll
    for (float& value : sum.values) value *= params_.alpha;
  }

  // Adds 64 columns of the residual, from a tile as the loader leaves it.
  __device__ __forceinline__ void add_residual(Sum& sum, int square, const char* tile) {
    const int row = first_row_ + lane() % 16;
    const auto* line = reinterpret_cast<const cute::uint128_t*>(tile + row * kBoxBytes);
#pragma unroll
    for (int group = 0; group < min(8, kTileN / 8 - 8 * square); group += 2) {
      uint32_t pairs[4];
      load_fragments(line[(group + lane() / 16) ^ (lane() % 8)], pairs);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const float2 pair = unpack_pair<T>(pairs[i]);
        float* values = &sum.values[32 * square + 4 * group + 2 * i];
        values[0] = fmaf(params_.beta, pair.x, values[0]);
        values[1] = fmaf(params_.beta, pair.y, values[1]);
      }
    }
  }

  __device__ __forceinline__ void capture(const Sum& sum) {
    const float factor = params_.residual.data ? 1.0f : params_.alpha;
    if (params_.bias) {
      asm volatile("cp.async.wait_all;" ::: "memory");
      __syncwarp();
      round([&](float value, float bias) { return fmaf(factor, value, bias); }, sum);
    } else if (factor != 1.0f) {
      round([&](float value) { return factor * value; }, sum);
    } else {
      round([](float value) { return value; }, sum);
    }
    drained_ = 0;
  }

  __device__ __forceinline__ bool is_pending() const { return drained_ < kPieces; }

  __device__ __forceinline__ bool has_whole_packs() const { return size_.n % kPackSize<T> == 0; }

  __device__ __forceinline__ bool activates() const {
    return params_.activation != Activation::kNone;
  }

  // One of the four phases of draining a piece, with no branch. Rows must be whole packs.
  template <Activation kKind>
  __device__ __forceinline__ void drain(int phase) {
    const Piece piece = piece_of(drained_);
    if (phase == 0) fetch(piece);
    if (phase == 1 || phase == 2) {
      const int index = phase - 1;
      const Pack<T>& pack = packs_[index];
      if (kKind != Activation::kNone)
        store_pack(params_.kept, piece, index, pack, false, params_.kept);
      store_pack(params_.out, piece, index, activated<kKind>(pack));
    }
    if (phase == 3) ++drained_;
  }

  // The same for rows of any length, with no activation.
  __device__ __forceinline__ void drain_ragged(int phase) {
    const Piece piece = piece_of(drained_, true);
    if (phase == 0) stage<true>(piece);
    if (phase == 1 || phase == 2) {
      const int index = phase - 1;
      store_pack(params_.out, piece, index, shifted(index), true);
    }
    if (phase == 3) {
      store_ends<false>(piece);
      ++drained_;
    }
  }

  __device__ __forceinline__ void flush() {
    reread_thread();
    if (!is_pending()) return;
    if (!activates() && has_whole_packs()) {
      // Unrolled, since a small product spends much of its time here.
#pragma unroll
      for (int turn = 0; turn < kPieces; ++turn) {
        if (turn < drained_) continue;
        fetch(piece_of(turn));
#pragma unroll
        for (int i = 0; i < 2; ++i) store_pack(params_.out, piece_of(turn), i, packs_[i]);
      }
    } else {
#pragma unroll 1
      for (int turn = drained_; turn < kPieces; ++turn) flush_any(turn);
    }
    drained_ = kPieces;
  }

 private:
  static constexpr int kStrips = HeldSum<kTileN>::kStrips;
  static constexpr unsigned kOwnRows = 0x1111;

  // In the warp's rows of the tile.
  struct Piece {
    int row, column;
  };

  __device__ __forceinline__ int lane() const { return thread_ % kWarpSize; }
  __device__ __forceinline__ int lane_in_row() const { return thread_ % 8; }

  // Keeps the compiler from holding all that follows from the lane in registers for good. Beside a
  // wide sum, that leaves an activation so few that its values are worked out one after another.
  __device__ __forceinline__ void reread_thread() {
    if constexpr (kTileN > 192) asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread_));
  }

  static __device__ __forceinline__ Piece piece_of(unsigned turn, bool ragged = false) {
    if (!ragged) return {int(turn % 2) * kPieceRows, int(turn / 2) * kPieceColumns};
    const bool lower = turn >= kStrips;
    return {lower * kPieceRows, int(turn - lower * kStrips) * kPieceColumns};
  }

  static __device__ __forceinline__ void load_fragments(const cute::uint128_t& line,
                                                        uint32_t (&pairs)[4]) {
    cute::SM75_U32x4_LDSM_N::copy(line, pairs[0], pairs[1], pairs[2], pairs[3]);
  }

  template <bool kCarries>
  __device__ __forceinline__ void stage(const Piece& piece) {
    const auto word = [&](cute::uint128_t& pack) -> uint32_t& {
      return reinterpret_cast<uint32_t*>(&pack)[lane() % 4];
    };
    const uint32_t carried = kCarries ? word(scratch_.staged.at(lane() / 4, 7)) : 0;
    __syncwarp();
    if (kCarries) word(scratch_.carried[lane() / 4]) = carried;
    held_.stage(piece.column / kPieceColumns * 2 + piece.row / kPieceRows, scratch_.staged);
    __syncwarp();
  }

  __device__ __forceinline__ void fetch(const Piece& piece) {
    stage<false>(piece);
#pragma unroll
    for (int i = 0; i < 2; ++i) packs_[i] = scratch_.staged.template own_pack<T>(i);
  }

  // The tile's columns that come before the row's first aligned address.
  __device__ __forceinline__ int lead(int index) const {
    return -(static_cast<unsigned>(window_.offset) + index * kPackRowStep * size_.n) % 8;
  }

  // Where, in a piece, the lane's pack starts.
  __device__ __forceinline__ int pack_column(int index, bool ragged) const {
    return 8 * lane_in_row() + (ragged ? lead(index) - 8 : 0);
  }

  // The bits of `whole_packs_` for some of the lane's rows, whose packs start at `column`.
  __device__ __forceinline__ unsigned packs_inside(unsigned rows, int column) const {
    unsigned strips = 0;
#pragma unroll
    for (int strip = 0; strip < kStrips; ++strip) {
      strips |= window_.spans(strip * kPieceColumns + column, 8) << strip;
    }
    return (window_.row_mask & rows) * strips;
  }

  // The aligned pack that starts in the staged one to the left of this lane's.
  __device__ __forceinline__ Pack<T> shifted(int index) const {
    StagedPiece& staged = scratch_.staged;
    const T* left =
        lane_in_row() ? staged.in_own_row<T>(index, lane_in_row() - 1)
                      : reinterpret_cast<T*>(&scratch_.carried[lane() / 8 + index * kPackRowStep]);
    const auto lower = bits_as<Pack<uint32_t>>(Pack<T>::load(left));
    const auto upper = bits_as<Pack<uint32_t>>(staged.own_pack<T>(index));
    return UnalignedPack<T, kPackSize<T>>(lower, upper, lead(index) * sizeof(T)).get();
  }

  // Its two terms vary with the lane and with the piece, so each is worked out once.
  __device__ __forceinline__ T* address_of(void* matrix, const Piece& piece, int index,
                                           int column) const {
    const int64_t of_piece = int64_t{size_.n} * (piece.row + index * kPackRowStep) + piece.column;
    return static_cast<T*>(matrix) + of_piece + (window_.offset + column);
  }

  __device__ __forceinline__ void store_pack(void* matrix, const Piece& piece, int index,
                                             const Pack<T>& pack, bool ragged = false,
                                             bool wanted = true) const {
    const int bit = piece.row + index * kPackRowStep + piece.column / kPieceColumns;
    store_if(whole_packs_ & unsigned{wanted} << bit,
             address_of(matrix, piece, index, pack_column(index, ragged)), pack);
  }

  __device__ __forceinline__ void prefetch_ends() const {
    const bool last = lane() % 2;
    const int row = lane_in_row() / 2 * kPackRowStep;
    const int column = last ? window_.end_column - 1 : window_.first_column;
    const bool wanted = (last ? has_tail_ : has_head_) & window_.holds(row, column);
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p prefetch.global.L2 [%0]; }" ::"l"(
                     address_of(params_.out, {row, 0}, 0, column)),
                 "r"(int{wanted}));
  }

  // The elements before a row's first aligned address and from its last one on, one for each lane.
  template <bool kActivates>
  __device__ __forceinline__ void store_ends(const Piece& piece) const {
#pragma unroll 1
    for (int last = !has_head_; last <= has_tail_; ++last) {
      const int first = last ? window_.end_column - 8 : window_.first_column;
      if (first + 8 <= piece.column || first >= piece.column + kPieceColumns) continue;
      const unsigned column = first + lane_in_row() - piece.column;
      const auto load = [&](int index) -> uint32_t {
        return scratch_.staged.template in_own_row<uint16_t>(index, column / 8 % 8)[column % 8];
      };
      Pack<T, 2> pair{load(0) | load(1) << 16};
      const auto store = [&](void* matrix) {
#pragma unroll
        for (int i = 0; i < 2; ++i) {
          const int to_boundary = (lead(i) - first) & 7;
          const bool is_loose = (lane_in_row() >= to_boundary) == last;
          const bool is_held = window_.holds(piece.row + i * kPackRowStep, piece.column + column);
          store_if(is_loose & is_held & (column < kPieceColumns),
                   address_of(matrix, piece, i, column),
                   static_cast<uint16_t>(pair.words[0] >> 16 * i));
        }
      };
      if constexpr (kActivates) {
        activate_between(store, [&]<Activation kKind>() { pair = activated<kKind>(pair); });
      } else {
        store(params_.out);
      }
    }
  }

  template <class Store, class Activate>
  __device__ __forceinline__ void activate_between(Store store, Activate activate) const {
    if (params_.kept) store(params_.kept);
    with_activation(params_.activation, activate);
    store(params_.out);
  }

  // For any epilogue and width.
  __device__ __forceinline__ void flush_any(int turn) {
    const bool ragged = !has_whole_packs();
    const Piece piece = piece_of(turn, ragged);
    if (ragged) {
      stage<true>(piece);
      store_ends<true>(piece);
#pragma unroll
      for (int i = 0; i < 2; ++i) packs_[i] = shifted(i);
    } else {
      fetch(piece);
    }
    const auto store = [&](void* matrix) {
#pragma unroll
      for (int i = 0; i < 2; ++i) store_pack(matrix, piece, i, packs_[i], ragged);
    };
    activate_between(store, [&]<Activation kKind>() {
#pragma unroll
      for (Pack<T>& pack : packs_) pack = activated<kKind>(pack);
    });
  }

  // `total` takes a sum and, if it wants it, the column's bias.
  template <class Total>
  __device__ __forceinline__ void round(Total total, const Sum& sum) {
    constexpr bool kBiased = std::is_invocable_v<Total, float, float>;
    uint32_t biases[4];
#pragma unroll
    for (int group = 0; group < kTileN / 8; ++group) {
      // All eight rows of a fragment come from one address.
      if (kBiased && group % 4 == 0) load_fragments(scratch_.bias[group + lane() / 8], biases);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const float* values = &sum.values[4 * group + 2 * half];
        uint32_t& pair = held_.pair(group, half);
        if constexpr (kBiased) {
          const float2 bias = unpack_pair<T>(biases[group % 4]);
          pair = pack_pair<T>(total(values[0], bias.x), total(values[1], bias.y));
        } else {
          pair = pack_pair<T>(total(values[0]), total(values[1]));
        }
      }
    }
  }

  const Epilogue& params_;
  const ProductSize& size_;
  WarpScratch<kTileN>& scratch_;
  const int first_row_;
  const bool tiles_overlap_;
  unsigned thread_ = threadIdx.x;
  HeldSum<kTileN> held_;
  Pack<T> packs_[2];
  OutputWindow window_;
  unsigned whole_packs_;     // Bit row + strip: whether the lane's pack there lies in the window.
  int has_head_, has_tail_;  // Whether its ends are this tile's to store.
  int drained_ = kPieces;
};

}  // namespace hpc::sm90
