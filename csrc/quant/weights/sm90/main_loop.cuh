// A warpgroup's sum over its course: 64 rows of the weight, decoded in registers, by kTokens.
#pragma once

#include "quant/weights/decoder.cuh"
#include "quant/weights/sm90/term_stream.cuh"
#include "tile/sm80/instructions.cuh"
#include "tile/sm90/mma.cuh"

namespace hpc::quant::weights {

// An instruction takes a fragment of the weight, 16 deep.
constexpr int kUnitFragments = 8, kRunFragments = 2, kSquareFragments = 4;

// Calls body<index>() for each index. nvcc leaves some loops around wgmma rolled.
template <int kCount, class Body>
__device__ __forceinline__ void unrolled(Body body) {
  [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
    (body.template operator()<kIndex>(), ...);
  }(std::make_integer_sequence<int, kCount>());
}

// A lane's codes for a unit. They are read from shared memory kLead fragments ahead of their use.
template <Coding kCoding, int kLead>
class UnitCodes {
  static constexpr bool kIsInt4 = kCoding == Coding::kInt4;

 public:
  static constexpr int kLineUnits = kIsInt4 ? 2 : 1;

  // The lane's offset from the warp's first line, within the swizzle.
  static __device__ __forceinline__ uint32_t offset() {
    const int lane = threadIdx.x % kWarpSize;
    if constexpr (kIsInt4) return lane % 16 * kBoxBytes + (lane / 16 ^ lane % 8) * 16;
    return lane / 4 * (kBoxBytes + 16) + lane % 4 * 2;
  }

  __device__ __forceinline__ void move_to(uint32_t line, int unit_in_line) {
    address_ = line ^ unit_in_line * (kBoxBytes / 2);
  }

  __device__ __forceinline__ void begin(uint32_t line, int unit_in_line) {
    move_to(line, unit_in_line);
    unrolled<kLead>([&]<int kFragment>() { read<kFragment>(); });
  }

  // `decode(word, pair, row)` makes each register. If it kReadsOn, the last kLead fragments read
  // the start of the unit that it has moved to.
  template <int kFragment, bool kReadsOn, class Decode>
  __device__ __forceinline__ sm80::Fragment next(Decode decode) {
    if constexpr (kReadsOn || kFragment + kLead < kUnitFragments) {
      read<(kFragment + kLead) % kUnitFragments>();
    }
    sm80::Fragment fragment;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const int word = kIsInt4 ? kFragment / 2 * 2 + i % 2 : 4 * kFragment + i;
      fragment.words[i] = decode(words_[word], kIsInt4 ? kFragment % 2 * 2 + i / 2 : 0, i % 2);
    }
    return fragment;
  }

 private:
  template <int kFragment>
  __device__ __forceinline__ void read() {
    if constexpr (!kIsInt4) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        asm volatile("ld.shared.u16 %0, [%1];"
                     : "=r"(words_[4 * kFragment + i])
                     : "r"((address_ ^ kFragment * 16) + i % 2 * 8 * kBoxBytes + i / 2 * 8));
      }
    } else if constexpr (kFragment % 4 == 0) {
      const sm80::Fragment runs = sm80::load_matrices<false>(address_ ^ kFragment * 8);
#pragma unroll
      for (int i = 0; i < 4; ++i) words_[kFragment + i] = runs.words[i];
    }
  }

  uint32_t address_;
  uint32_t words_[4 * kUnitFragments];
};

// Gives two warpgroups the tensor cores in alternation. Left to themselves, both decode at the same
// time, and then both multiply.
class Relay {
 public:
  __device__ __forceinline__ Relay(int group, bool is_used) : group_(group), is_used_(is_used) {
    if (group_) pass();
  }

  __device__ __forceinline__ void take() const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p bar.sync %0, %2; }" ::"r"(kFirst + group_),
        "r"(int{is_used_}), "n"(kThreads));
  }

  __device__ __forceinline__ void pass() const {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %1, 0; @p bar.arrive %0, %2; }" ::"r"(kFirst + 1 - group_),
        "r"(int{is_used_}), "n"(kThreads));
  }

  __device__ __forceinline__ void end() const {
    if (!group_) take();
  }

 private:
  static constexpr int kFirst = 2, kThreads = 2 * kGroupWarps * kWarpSize;
  const int group_;
  const bool is_used_;
};

template <class T, int kTokens, int kSquares>
class MainLoop {
  static constexpr int kShortLead = 3;

 public:
  using Sums = float[kTokens / 2];

  __device__ __forceinline__ MainLoop(const Rings& rings, Pipeline& weight_ring, Pipeline& x_ring,
                                      char* memory, int turn, int first_row)
      : rings_(rings),
        weight_ring_(weight_ring),
        x_ring_(x_ring),
        first_line_(sm80::shared_address(memory) + turn * rings.weight_turn_bytes +
                    first_row * kBoxBytes),
        first_square_(
            sm90::TileAddress::of(memory).offset(rings.x_offset + turn * rings.x_turn_bytes)) {}

  // Multiplies the exact codes, and scales the sums of each of a unit's kParts in fp32. That is
  // less work for few tokens. Calls `before(unit)` for each line.
  template <Coding kCoding, int kParts, class Stream, class Before>
  __device__ __forceinline__ void scale_sums(Sums& sums, Stream& stream, Format format, int units,
                                             const Relay& relay, Before before) {
    static_assert(kSquares == 2);
    using Codes = UnitCodes<kCoding, kCoding == Coding::kInt4 ? kUnitFragments : kShortLead>;
    constexpr int kLineUnits = Codes::kLineUnits;
    constexpr int kPartFragments = kUnitFragments / kParts;
    // A warp stalls on an instruction until the one before has run, so it cannot decode beside long
    // ones. The other warpgroup can.
    constexpr bool kRelays = kTokens > 32;
    constexpr int kAtOnce = kRelays ? kUnitFragments : kTokens * kParts > 16 ? 2 : 4;
    const Decoder<T, kCoding> decoder(format);
    const uint32_t own_line = first_line_ + Codes::offset();
#pragma unroll 1
    for (int first = 0; first < units; first += kLineUnits) {
      __builtin_assume(first % kLineUnits == 0);
      before(first);
      const uint32_t line = await_line(own_line);
      Codes codes;
      codes.begin(line, 0);
      unrolled<kLineUnits>([&]<int kUnit>() {
        if (kUnit == 0 || kParts > 1) {
          stream.template begin_unit<true, Decoder<T, kCoding>>(first + kUnit);
        }
        ReadyTerms terms[kParts];
        Sums parts[kParts];
        sm80::Fragment fragments[kUnitFragments];
        unrolled<kParts>([&]<int kPart>() { terms[kPart] = stream.of(first + kUnit, kPart); });
        x_ring_.await_full();
        unrolled<kUnitFragments>([&]<int kLast>() {
          fragments[kLast] =
              codes.template next<kLast, false>([&](uint32_t word, int pair, int row) {
                return decoder.exact(word, pair, terms[kLast / kPartFragments].zeros, row);
              });
          if constexpr ((kLast + 1) % kAtOnce == 0) {
            constexpr int kFirst = kLast + 1 - kAtOnce;
            unrolled<kAtOnce>([&]<int kIndex>() { pin(fragments[kFirst + kIndex].words); });
            cute::warpgroup_arrive();
            unrolled<kAtOnce>([&]<int kIndex>() {
              constexpr int kOwn = kFirst + kIndex;
              multiply(parts[kOwn / kPartFragments], fragments[kOwn], kOwn, kOwn % kPartFragments);
              // Any sooner, and ptxas would move it ahead of the decoding.
              if (kRelays && kOwn == 0) relay.take();
            });
            cute::warpgroup_commit_batch();
            if (kRelays) relay.pass();
            // This frees the fragments' registers.
            if constexpr (kAtOnce == 2 && kLast + 1 < kUnitFragments) cute::warpgroup_wait<1>();
          }
        });
        if constexpr (kUnit + 1 < kLineUnits) codes.begin(line, kUnit + 1);
        if (kUnit == 0) stream.look_ahead(first, decoder.kMiddle);
        if (kUnit + 1 == kLineUnits) release_line(true);
        x_ring_.advance();
        cute::warpgroup_wait<0>();
        x_ring_.release_previous();
        unrolled<kParts>([&]<int kPart>() {
          pin(parts[kPart]);
#pragma unroll
          for (int i = 0; i < kTokens / 2; ++i) {
            sums[i] =
                fmaf(parts[kPart][i], __uint_as_float(terms[kPart].scales[i / 2 % 2]), sums[i]);
          }
        });
      });
    }
  }

  // Decodes each fragment while the one before it is multiplied. The tensor cores idle in any long
  // gap between two fragments, so each gap takes a share of the next unit's preparation.
  template <Coding kCoding, class Stream, class Before>
  __device__ __forceinline__ void scale_weights(Sums& sums, Stream& stream, Format format,
                                                int units, Before before) {
    using Codes = UnitCodes<kCoding, kShortLead>;
    constexpr int kStageFragments = kSquares * kSquareFragments;
    const Decoder<T, kCoding> decoder(format);
    const uint32_t own_line = first_line_ + Codes::offset();
    Codes codes;
    codes.begin(await_line(own_line), 0);
    stream.template begin_unit<false, Decoder<T, kCoding>>(0);
    ReadyTerms terms[kUnitRuns];
    terms[0] = stream.of(0, 0);
    stream.look_ahead(0, decoder.kMiddle);
    pin(sums);
    int unit = 0;
    // A way around the loop would make ptxas wait for each instruction.
#pragma unroll 1
    do {
      before(unit);
      const int next = unit + 1;
      unrolled<kUnitFragments>([&]<int kFragment>() {
        constexpr int kRun = kFragment / kRunFragments, kInStage = kFragment % kStageFragments;
        auto fragment = codes.template next<kFragment, true>([&](uint32_t word, int pair, int row) {
          return decoder.scaled(word, pair, terms[kRun].zeros, row, terms[kRun].scales[row]);
        });
        if (kInStage == 0) x_ring_.await_full();
        pin(fragment.words);
        cute::warpgroup_arrive();
        multiply(sums, fragment, kInStage, true);
        cute::warpgroup_commit_batch();
        if constexpr (kFragment < kUnitRuns - 1)
          terms[kFragment + 1] = stream.of(unit, kFragment + 1);
        if (kFragment == 2) stream.template begin_unit<false, Decoder<T, kCoding>>(next);
        if (kFragment + kShortLead + 1 == kUnitFragments) {
          const int in_line = next % Codes::kLineUnits;
          release_line(in_line == 0);
          // After the last unit, whatever the stage holds is read and left unused.
          if (in_line == 0 && next < units) weight_ring_.await_full();
          codes.move_to(in_stage(own_line), in_line);
        }
        if (kFragment == 5) terms[0] = stream.of(next, 0);
        if (kFragment == 6) stream.look_ahead(next, decoder.kMiddle);
        // With two in flight and so many branches, ptxas would wait for each instruction.
        cute::warpgroup_wait<1>();
        if (kInStage == 0) x_ring_.release_previous(kFragment > 0 || unit > 0);
        if (kInStage + 1 == kStageFragments) x_ring_.advance();
      });
    } while (++unit < units);
    cute::warpgroup_wait<0>();
    pin(sums);
    x_ring_.release_previous();
  }

 private:
  __device__ __forceinline__ uint32_t await_line(uint32_t in_first_stage) {
    weight_ring_.await_full();
    return in_stage(in_first_stage);
  }

  __device__ __forceinline__ uint32_t in_stage(uint32_t in_first_stage) const {
    return in_first_stage + weight_ring_.stage() * rings_.weight_stage_bytes;
  }

  __device__ __forceinline__ void release_line(bool has_ended) {
    if (has_ended) weight_ring_.advance();
    weight_ring_.release_previous(has_ended);
  }

  // Keeps the compiler from moving a use of the registers across a wait or a start.
  template <class Word, int kCount>
  static __device__ __forceinline__ void pin(Word (&words)[kCount]) {
    [&]<int... kIndex>(std::integer_sequence<int, kIndex...>) {
      (cute::warpgroup_fence_operand(words[kIndex]), ...);
    }(std::make_integer_sequence<int, kCount>());
  }

  // `index` counts fragments from the start of the tokens' stage.
  __device__ __forceinline__ void multiply(Sums& sums, const sm80::Fragment& fragment, int index,
                                           bool adds) const {
    namespace GMMA = cute::SM90::GMMA;
    using Element = std::conditional_t<std::is_same_v<T, bf16>, cute::bfloat16_t, cute::half_t>;
    using Extent = cute::tuple<cute::Int<64>, cute::Int<kTokens>, cute::Int<16>>;
    using Instruction = decltype(GMMA::rs_op_selector<Element, Element, float, Extent>());
    const auto tokens = first_square_.offset(rings_.x_stage_bytes, x_ring_.stage())
                            .offset(kTokens * kBoxBytes, index / kSquareFragments)
                            .offset(kBoxBytes / kSquareFragments, index % kSquareFragments);
    [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      const auto& four = fragment.words;
      Instruction::fma(four[0], four[1], four[2], four[3], tokens.descriptor(), sums[kIndex]...,
                       static_cast<GMMA::ScaleOut>(adds));
    }(std::make_index_sequence<kTokens / 2>());
  }

  const Rings& rings_;
  Pipeline &weight_ring_, &x_ring_;
  const uint32_t first_line_;  // The warp's, in the first stage.
  const sm90::TileAddress first_square_;
};

}  // namespace hpc::quant::weights
