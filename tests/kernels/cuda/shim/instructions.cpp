// Written from the PTX ISA's sections on ldmatrix and on "Matrix Fragments for mma.m16n8k16 with
// floating point type". It includes none of the kernels' code, to share none of its mistakes.
#include "instructions.h"

#include <cmath>
#include <cstring>

#include "machine.h"

namespace shim {
namespace {

template <class Operand>
Operand& of_lane(void* const* operands, int lane) {
  return *static_cast<Operand*>(operands[lane]);
}

template <class To, class From>
To same_bits(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

// Lanes 8m to 8m + 7 name the rows of matrix m. Four consecutive lanes receive one row of it, or
// with .trans one column, in register m.
void distribute(void* const* loads, bool transposed) {
  for (int matrix = 0; matrix < 4; ++matrix) {
    auto source = [&](int row) -> MatrixLoad& {
      return of_lane<MatrixLoad>(loads, 8 * matrix + row);
    };
    auto element = [&](int line, int i) -> std::uint32_t {
      return transposed ? source(i).row[line] : source(line).row[i];
    };
    unsigned banks = 0;
    for (int row = 0; row < 8; ++row) banks |= 0xfu << (source(row).address / 4 % 32);
    if (banks != 0xffffffff) fail("ldmatrix has a bank conflict");
    for (int lane = 0; lane < kLanes; ++lane) {
      const int line = lane / 4, i = 2 * (lane % 4);
      of_lane<MatrixLoad>(loads, lane).result[matrix] =
          element(line, i) | element(line, i + 1) << 16;
    }
  }
}

struct Float16Table {
  float values[1 << 16];
  Float16Table() {
    for (int bits = 0; bits < 1 << 16; ++bits) values[bits] = same_bits<_Float16, uint16_t>(bits);
  }
} const float16;

}  // namespace

std::uint16_t round_to_half(float x, bool is_bfloat16) {
  if (std::isnan(x)) return 0x7fff;
  if (!is_bfloat16) return same_bits<std::uint16_t>(static_cast<_Float16>(x));
  const auto bits = same_bits<std::uint32_t>(x);
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;  // ties to even
}

float from_half(std::uint16_t bits, bool is_bfloat16) {
  return is_bfloat16 ? same_bits<float>(std::uint32_t{bits} << 16) : float16.values[bits];
}

void shuffle_butterfly(void* const* exchanges) {
  for (int lane = 0; lane < kLanes; ++lane) {
    Exchange& mine = of_lane<Exchange>(exchanges, lane);
    mine.result = of_lane<Exchange>(exchanges, lane ^ mine.distance).value;
  }
}

void ballot(void* const* exchanges) {
  std::uint32_t votes = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (of_lane<Exchange>(exchanges, lane).value) votes |= 1u << lane;
  }
  for (int lane = 0; lane < kLanes; ++lane) of_lane<Exchange>(exchanges, lane).result = votes;
}

void ldmatrix(void* const* loads) { distribute(loads, false); }
void ldmatrix_trans(void* const* loads) { distribute(loads, true); }

void mma_m16n8k16(void* const* products) {
  float a[16][16], b[16][8], ab[16][8] = {};
  for (int lane = 0; lane < kLanes; ++lane) {
    const MatrixProduct& mine = of_lane<MatrixProduct>(products, lane);
    const int group = lane >> 2, in_group = lane % 4;
    auto element = [&](const std::uint32_t* registers, int i) {  // low to high
      return from_half(registers[i / 2] >> (i % 2 * 16), mine.is_bfloat16);
    };
#pragma GCC unroll 8
    for (int i = 0; i < 8; ++i) {
      const int row = i < 2 || (4 <= i && i < 6) ? group : group + 8;
      a[row][in_group * 2 + (i & 1) + (i < 4 ? 0 : 8)] = element(mine.a, i);
      if (i < 4) b[in_group * 2 + (i & 1) + (i < 2 ? 0 : 8)][group] = element(mine.b, i);
    }
  }
  for (int k = 0; k < 16; ++k) {
    for (int row = 0; row < 16; ++row) {
      for (int column = 0; column < 8; ++column) ab[row][column] += a[row][k] * b[k][column];
    }
  }
  for (int lane = 0; lane < kLanes; ++lane) {
    const int group = lane >> 2, in_group = lane % 4;
    float* const c = of_lane<MatrixProduct>(products, lane).c;
    for (int i = 0; i < 4; ++i) c[i] += ab[i < 2 ? group : group + 8][in_group * 2 + (i & 1)];
  }
}

}  // namespace shim
