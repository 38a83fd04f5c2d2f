// The shapes that are compiled. hpc_ops/attention/routes/portable.py lists their tiles.
#pragma once

#include "attention/portable/forward.cuh"
#include "attention/portable/key_gradients.cuh"
#include "attention/portable/query_gradient.cuh"

namespace hpc::attention::portable {

template <class... Passes>
struct Choice {};

template <class T, int kDepth>
struct Shapes {
  template <int kBands, int kStep, int kLead, int kResident = 2, bool kPadded = false>
  using Plain = BlockShape<T, kDepth, Kind::kPlain, kBands, kStep, kResident, kLead, kPadded>;

  template <int kStep, int kLead, bool kPadded = false, int kBands = (kDepth > 128 ? 1 : 2)>
  using Dropping = BlockShape<T, kDepth, Kind::kDropping, kBands, kStep, 2, kLead, kPadded>;

  template <int kStep>
  using General = BlockShape<T, kDepth, Kind::kGeneral, 1, kStep, (kDepth > 64 ? 2 : 3),
                             (kDepth > 128 ? 0 : 16)>;
  using GeneralQueries = General<(kDepth > 128 ? 32 : 64)>;

  static auto forward() {
    const auto with = []<class... More>(More...) {
      return Choice<Forward<GeneralQueries>, Forward<More>...>();
    };
    if constexpr (kDepth == 32) return with(Plain<2, 64, 0, 3>(), Dropping<128, 16>());
    if constexpr (kDepth == 64) return with(Plain<2, 128, 16, 2, true>(), Dropping<64, 16, true>());
    if constexpr (kDepth == 96) return with(Plain<2, 64, 32>(), Dropping<48, 32>());
    if constexpr (kDepth == 128) return with(Plain<2, 64, 32, 2, true>(), Dropping<32, 32, true>());
    if constexpr (kDepth == 256) return with(Plain<1, 64, 32>(), Dropping<64, 32>());
  }

  static auto query_gradient() {
    const auto with = []<class... More>(More...) {
      return Choice<QueryGradient<GeneralQueries>, QueryGradient<More>...>();
    };
    if constexpr (kDepth == 32) return with(Plain<2, 64, 16>(), Dropping<64, 16>());
    if constexpr (kDepth == 64) return with(Plain<2, 64, 32>(), Dropping<64, 32>());
    if constexpr (kDepth == 96) return with(Plain<2, 48, 32>(), Dropping<32, 32>());
    if constexpr (kDepth == 128) return with(Plain<2, 32, 64>(), Dropping<32, 96>());
    if constexpr (kDepth == 256) return with(Plain<1, 32, 0>(), Dropping<32, 0>());
  }

  static auto key_gradients() {
    const auto with = []<class... More>(More...) {
      return Choice<KeyGradients<General<32>, (kDepth > 128)>,
                    KeyGradients<More, (kDepth > 64)>...>();
    };
    if constexpr (kDepth == 32) return with(Plain<2, 48, 16>(), Dropping<48, 16, true>());
    if constexpr (kDepth == 64) return with(Plain<2, 32, 0>(), Dropping<64, 16, false, 1>());
    if constexpr (kDepth == 96)
      return with(Plain<2, 64, 32>(), Plain<2, 48, 32>(), Dropping<48, 32>());
    if constexpr (kDepth == 128)
      return with(Plain<2, 48, 32>(), Plain<2, 32, 32>(), Dropping<32, 32>());
    if constexpr (kDepth == 256) return with(Plain<1, 32, 32>(), Dropping<32, 32>());
  }
};

}  // namespace hpc::attention::portable
