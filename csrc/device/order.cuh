// Floats as unsigned keys whose order is that of torch.sort: NaN above infinity, -0 equal to 0.
#pragma once

#include <cstdint>

namespace hpc {

// Below the key of every value, even when both are cut to their leading 16 bits.
constexpr uint32_t kNoKey = 0;

// Gives the greater key to the value that is to be selected first.
class Order {
 public:
  __device__ explicit Order(bool largest)
      : direction_(largest ? 1u : -1u), offset_(largest ? 0u : 1u << 16) {}

  __device__ __forceinline__ uint32_t key(float value) const {
    // The addition turns -0 into 0 and every NaN into 0x7fffffff.
    const int bits = __float_as_int(__fadd_rn(value, 0.f));
    const uint32_t ascending = bits ^ (bits >> 31 | 0x80000000u);
    return ascending * direction_ + offset_;
  }

 private:
  uint32_t direction_;
  uint32_t offset_;
};

}  // namespace hpc
