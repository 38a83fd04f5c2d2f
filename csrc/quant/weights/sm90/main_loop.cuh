// A warpgroup's sum over its course: 64 rows of the weight, decoded in registers, by kTokens.
#pragma once

#include "quant/weights/decoder.cuh"
#include "quant/weights/sm90/rings.cuh"
#include "quant/weights/terms.cuh"
#include "tile/sm80/instructions.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::quant::weights {

// The terms for both rows of a lane, as the decoder takes them.
struct ReadyTerms {
  uint32_t scales[2], zeros;
};

// Four lanes share their rows. So each loads the terms for one of the next four units, or for one
// run of the next unit if they are fine, while those before are in use.
class TermStream {
 public:
  __device__ __forceinline__ TermStream(const TermTable& table, const Course& course, int turn,
                                        int upper)
      : table_(&table), course_(course), turn_(turn), rows_(table.rows(upper)) {}

  // A sector holds eight scales.
  __device__ __forceinline__ void prefetch() const {
    table_->prefetch(rows_, course_.depth(0, turn_) + seat() * 8 * kUnitDepth);
  }

  __device__ __forceinline__ void request(int unit, int middle, bool is_fine) {
    const unsigned k = is_fine ? course_.depth(unit, turn_) + seat() * kRunDepth
                               : course_.depth(unit + seat(), turn_);
    requested_ = table_->load(rows_, k, middle);
  }

  template <bool kScalesSums, class Decoder>
  __device__ __forceinline__ void begin_unit(int unit, bool is_fine) {
    if (!is_fine && unit % 4) return;
#pragma unroll
    for (int row = 0; row < 2; ++row) {
      const float scale = requested_.scales[row];
      ready_.scales[row] = kScalesSums ? __float_as_uint(scale) : Decoder::scale(scale);
    }
    ready_.zeros = Decoder::zeros(requested_.zeros[0], requested_.zeros[1]);
  }

  // Apart from `begin_unit`, or ptxas loads to spare registers, and waits there to copy from them.
  __device__ __forceinline__ void look_ahead(int unit, int middle, bool is_fine) {
    if (is_fine || unit % 4 == 0) request(unit + (is_fine ? 1 : 4), middle, is_fine);
  }

  __device__ __forceinline__ ReadyTerms from(int seat) const {
    const auto get = [&](uint32_t word) { return __shfl_sync(kFullWarp, word, seat, 4); };
    return {.scales = {get(ready_.scales[0]), get(ready_.scales[1])}, .zeros = get(ready_.zeros)};
  }

 private:
  static __device__ __forceinline__ int seat() { return threadIdx.x % 4; }

  const TermTable* table_;
  Course course_;
  int turn_;
  TermRows rows_;
  Terms requested_;
  ReadyTerms ready_;
};

// A lane's codes for half a unit, which is one square of the tokens.
template <Coding kCoding>
struct HalfCodes {
  static constexpr bool kIsInt4 = kCoding == Coding::kInt4;
  uint32_t words[kIsInt4 ? 4 : 16];

  // The lane's offset from the warp's first line, within the swizzle.
  static __device__ __forceinline__ uint32_t offset() {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kIsInt4) return lane % 16 * kBoxBytes + (lane / 16 ^ lane % 8) * 16;
    return lane / 4 * (kBoxBytes + 16) + lane % 4 * 2;
  }

  __device__ __forceinline__ void load(uint32_t address, int half) {
    if constexpr (kIsInt4) {
      *this = bits_as<HalfCodes>(sm80::load_matrices<false>(address ^ half * 32));
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        asm volatile(
            "ld.shared.u16 %0, [%1];"
            : "=r"(words[i])
            : "r"((address ^ (half * 4 + i / 4) * 16) + i % 2 * 8 * kBoxBytes + i / 2 % 2 * 8));
      }
    }
  }

  // For register i of the four fragments, which is in row i % 2.
  __device__ __forceinline__ uint32_t word(int i) const {
    return words[kIsInt4 ? i / 8 * 2 + i % 2 : i];
  }
  static __device__ __forceinline__ int pair(int i) { return kIsInt4 ? i / 2 % 4 : 0; }
};

template <class T, int kTokens, int kSquares>
struct MainLoop {
  using Sums = float[kTokens / 2];
  using Fragments = uint32_t[16];

  const Rings& rings;
  Pipeline &weight_ring, &x_ring;
  uint32_t first_line;  // The warp's, in the first stage.
  sm90::TileAddress first_square;

  __device__ __forceinline__ MainLoop(const Rings& rings, Pipeline& weight_ring, Pipeline& x_ring,
                                      char* memory, int turn, int first_row)
      : rings(rings),
        weight_ring(weight_ring),
        x_ring(x_ring),
        first_line(sm80::shared_address(memory) + turn * rings.weight_turn_bytes +
                   first_row * kBoxBytes),
        first_square(
            sm90::TileAddress::of(memory).offset(rings.x_offset + turn * rings.x_turn_bytes)) {}

  // Multiplies the exact codes, and scales each unit's sums in fp32. That is less work for up to
  // about 64 tokens. Calls `before(unit)`.
  template <Coding kCoding, class Before>
  __device__ __forceinline__ void scale_sums(Sums& sums, TermStream& stream, Format format,
                                             int units, Before before) {
    static_assert(kSquares == 2);
    const Decoder<T, kCoding> decoder(format);
    const uint32_t line = first_line + HalfCodes<kCoding>::offset();
    constexpr int kLineUnits = kCoding == Coding::kInt4 ? 2 : 1;
    // 32 tokens leave no registers for it.
    constexpr bool kLoadsAhead = kLineUnits == 2 && kTokens != 32;
#pragma unroll 1
    for (int unit = 0; unit < units; unit += kLineUnits) {
      before(unit);
      stream.begin_unit<true, Decoder<T, kCoding>>(unit, false);
      HalfCodes<kCoding> codes[kLineUnits][2];
      const uint32_t address = await_codes<kCoding>(line, 0);
#pragma unroll
      for (int part = 0; part < kLineUnits; ++part) {
        Fragments fragments[2];
        Sums unit_sums;
        const ReadyTerms terms = stream.from(unit + part);
#pragma unroll
        for (int half = 0; half < 2; ++half) {
          if (part == 0 || !kLoadsAhead) load_codes(codes[part], address ^ 64 * part, half);
#pragma unroll
          for (int i = 0; i < 16; ++i) {
            const auto& own = codes[part][half];
            fragments[half][i] = decoder.exact(own.word(i), own.pair(i), terms.zeros, i % 2);
          }
          if (half == 0) x_ring.await_full();
          if (kLoadsAhead && part == 0 && half == 1)
            load_codes(codes[kLineUnits - 1], address ^ 64, 0);
          multiply(unit_sums, fragments[half], half, half > 0);
        }
        if (part == 0) stream.look_ahead(unit, decoder.kMiddle, false);
        if (part == kLineUnits - 1) release_codes<kCoding>(part);
        x_ring.advance();
        await_sums(unit_sums);
        x_ring.release_previous();
#pragma unroll
        for (int i = 0; i < kTokens / 2; ++i) {
          sums[i] = fmaf(unit_sums[i], __uint_as_float(terms.scales[i / 2 % 2]), sums[i]);
        }
      }
    }
  }

  // Decodes half a unit while the half before is multiplied.
  template <Coding kCoding, class Before>
  __device__ __forceinline__ void scale_weights(Sums& sums, TermStream& stream, Format format,
                                                bool is_fine, int units, Before before) {
    const Decoder<T, kCoding> decoder(format);
    const uint32_t line = first_line + HalfCodes<kCoding>::offset();
    pin(sums);
    int unit = 0;
    // A way around the loop would make ptxas wait for each instruction.
#pragma unroll 1
    do {
      before(unit);
      stream.begin_unit<false, Decoder<T, kCoding>>(unit, is_fine);
      ReadyTerms terms;
      const uint32_t address = await_codes<kCoding>(line, unit);
      HalfCodes<kCoding> codes[2];
      Fragments fragments[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        load_codes(codes, address, half);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const int run = 2 * half + i / 8;
          if (i % 8 == 0) terms = stream.from(is_fine ? run : unit);
          fragments[half][i] = decoder.scaled(codes[half].word(i), codes[half].pair(i), terms.zeros,
                                              i % 2, terms.scales[i % 2]);
        }
        const int square = half % kSquares;
        if (square == 0) x_ring.await_full();
        multiply(sums, fragments[half], square, true);
        if (half == 0) stream.look_ahead(unit, decoder.kMiddle, is_fine);
        if (half == 1) release_codes<kCoding>(unit);
        cute::warpgroup_wait<1>();
        if (square == 0) x_ring.release_previous(half > 0 || unit > 0);
        if (square == kSquares - 1) x_ring.advance();
      }
    } while (++unit < units);
    await_sums(sums);
    x_ring.release_previous();
  }

 private:
  template <Coding kCoding>
  __device__ __forceinline__ uint32_t await_codes(uint32_t line, int unit) {
    weight_ring.await_full();
    const uint32_t address = line + weight_ring.stage() * rings.weight_stage_bytes;
    return kCoding == Coding::kInt4 ? address ^ unit % 2 * (kBoxBytes / 2) : address;
  }

  // INT4 takes so few registers that both halves come at once.
  template <Coding kCoding>
  static __device__ __forceinline__ void load_codes(HalfCodes<kCoding> (&codes)[2],
                                                    uint32_t address, int half) {
    if (half == 0) codes[0].load(address, 0);
    if (half == (kCoding != Coding::kInt4)) codes[1].load(address, 1);
  }

  template <Coding kCoding>
  __device__ __forceinline__ void release_codes(int unit) {
    const bool ends_line = kCoding != Coding::kInt4 || unit % 2;
    if (ends_line) weight_ring.advance();
    weight_ring.release_previous(ends_line);
  }

  template <class Word, int kCount>
  static __device__ __forceinline__ void pin(Word (&words)[kCount]) {
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      (cute::warpgroup_fence_operand(words[kIndex]), ...);
    }(std::make_index_sequence<kCount>());
  }

  static __device__ __forceinline__ void await_sums(Sums& sums) {
    cute::warpgroup_wait<0>();
    pin(sums);
  }

  __device__ __forceinline__ void multiply(Sums& sums, Fragments& fragments, int square,
                                           bool adds) const {
    namespace GMMA = cute::SM90::GMMA;
    using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;
    using Extent = cute::tuple<cute::Int<64>, cute::Int<kTokens>, cute::Int<16>>;
    using Instruction = decltype(GMMA::rs_op_selector<Element, Element, float, Extent>());
    const auto tokens = first_square.offset(rings.x_stage_bytes, x_ring.stage())
                            .offset(kTokens * kBoxBytes, square);
    pin(fragments);
    cute::warpgroup_arrive();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
        const uint32_t* four = &fragments[4 * i];
        Instruction::fma(four[0], four[1], four[2], four[3], tokens.offset(32, i).descriptor(),
                         sums[kIndex]..., static_cast<GMMA::ScaleOut>(adds || i > 0));
      }(std::make_index_sequence<kTokens / 2>());
    }
    cute::warpgroup_commit_batch();
  }
};

}  // namespace hpc::quant::weights
