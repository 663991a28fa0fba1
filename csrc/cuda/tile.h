// 16×16 matrices in a warp's registers, laid out as the tensor cores take and give them.
//
// Four neighbouring lanes, a quad, share two rows that lie 8 apart. Each lane holds four columns
// of both: a pair in the left half, and the same pair in the right.
#pragma once

#include <ptx.h>

namespace advmask::gpu {

constexpr int kTile = 16;
constexpr int kWarp = 32;
constexpr unsigned kAllLanes = 0xffffffff;

__host__ __device__ constexpr int tiles_for(int rows) { return (rows + kTile - 1) / kTile; }

__device__ __forceinline__ int lane() { return threadIdx.x % kWarp; }
__device__ __forceinline__ int warp() { return threadIdx.x / kWarp; }

// A lane's element `e` is at row_on(side_of(e)), first_column() + columns_to(e).
__device__ __forceinline__ int side_of(int e) { return e / 2 % 2; }
__device__ __forceinline__ int row_on(int side) { return lane() / 4 + 8 * side; }
__device__ __forceinline__ int first_column() { return lane() % 4 * 2; }
__device__ __forceinline__ int columns_to(int e) { return e % 2 + e / 4 * 8; }

struct Tile {
  float at[8];
};

// The same elements in half precision, two a word: the left operand of a product.
struct HalfTile {
  unsigned pairs[4];
};

template <Format F>
__device__ __forceinline__ HalfTile narrow(const Tile& x) {
  HalfTile half;
#pragma unroll
  for (int i = 0; i < 4; ++i) half.pairs[i] = ptx::pack<F>(x.at[2 * i], x.at[2 * i + 1]);
  return half;
}

template <Format F>
__device__ __forceinline__ Tile widen(const HalfTile& half) {
  Tile x;
#pragma unroll
  for (int e = 0; e < 8; ++e) {
    const unsigned bits = e % 2 ? half.pairs[e / 2] >> 16 : half.pairs[e / 2] & 0xffff;
    x.at[e] = F == Format::float16 ? ptx::widen_float16(bits) : __uint_as_float(bits << 16);
  }
  return x;
}

// sum += a b, where b's first two words are its left half.
template <Format F>
__device__ __forceinline__ void multiply_add(Tile& sum, const HalfTile& a, const unsigned (&b)[4]) {
  ptx::multiply_add<F>(sum.at, a.pairs, b);
  ptx::multiply_add<F>(sum.at + 4, a.pairs, b + 2);
}

// A tile whose every row is the 16 `values`.
__device__ __forceinline__ Tile repeat_row(const float* values) {
  const float2 left = *reinterpret_cast<const float2*>(values + first_column());
  const float2 right = *reinterpret_cast<const float2*>(values + first_column() + 8);
  return {{left.x, left.y, left.x, left.y, right.x, right.y, right.x, right.y}};
}

__device__ __forceinline__ float max_along_row(float x) {
  x = fmaxf(x, __shfl_xor_sync(kAllLanes, x, 1));
  return fmaxf(x, __shfl_xor_sync(kAllLanes, x, 2));
}

__device__ __forceinline__ float sum_along_row(float x) {
  x += __shfl_xor_sync(kAllLanes, x, 1);
  return x + __shfl_xor_sync(kAllLanes, x, 2);
}

__device__ __forceinline__ float sum_over_quads(float x) {
#pragma unroll
  for (int distance = 4; distance < kWarp; distance *= 2) {
    x += __shfl_xor_sync(kAllLanes, x, distance);
  }
  return x;
}

// Word j of a quad's lane i becomes word i of its lane j.
__device__ __forceinline__ void transpose_in_quad(unsigned (&words)[4]) {
#pragma unroll
  for (int bit = 1; bit <= 2; ++bit) {
    const bool upper = lane() & bit;
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      if (j & bit) continue;
      const unsigned got = __shfl_xor_sync(kAllLanes, upper ? words[j] : words[j | bit], bit);
      words[j] = upper ? got : words[j];
      words[j | bit] = upper ? words[j | bit] : got;
    }
  }
}

// A HalfTile in shared memory, as four 8×8 matrices of 128 bytes, so that no access conflicts.
struct SharedTile {
  unsigned words[4][kWarp];

  // The two matrices off the diagonal change places, which is half of transposing the tile.
  __device__ static int slot(int pair) { return pair % 2 * 2 + pair / 2; }

  __device__ void put(const HalfTile& x) {
#pragma unroll
    for (int i = 0; i < 4; ++i) words[slot(i)][lane()] = x.pairs[i];
  }

  // Each lane gets back what it put, so this needs no barrier.
  __device__ HalfTile get() const {
    HalfTile x;
#pragma unroll
    for (int i = 0; i < 4; ++i) x.pairs[i] = words[slot(i)][lane()];
    return x;
  }

  __device__ HalfTile transposed() const {
    HalfTile x;
    ptx::load_matrices_transposed(x.pairs, reinterpret_cast<const uint4*>(words) + lane());
    return x;
  }
};

}  // namespace advmask::gpu
