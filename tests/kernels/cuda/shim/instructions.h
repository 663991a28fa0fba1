// The warp-wide instructions. Each takes one of these from every lane, and fills in its result.
#pragma once

#include <cstdint>

namespace shim {

struct Exchange {
  std::uint32_t value;
  int distance;
  std::uint32_t result;
};

struct MatrixLoad {
  std::uintptr_t address;
  std::uint16_t row[8];  // what lies there
  std::uint32_t result[4];
};

struct MatrixProduct {
  bool is_bfloat16;
  std::uint32_t a[4], b[2];
  float c[4];
};

void shuffle_butterfly(void* const* exchanges);
void ballot(void* const* exchanges);
void ldmatrix(void* const* loads);
void ldmatrix_trans(void* const* loads);
void mma_m16n8k16(void* const* products);

std::uint16_t round_to_half(float x, bool is_bfloat16);
float from_half(std::uint16_t bits, bool is_bfloat16);

}  // namespace shim
