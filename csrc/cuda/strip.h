// A strip is 16 rows of one head, and the unit of a warp's work. It comes from global memory into
// a SharedStrip, is multiplied as a HalfStrip, and goes back to global memory from a SumStrip.
#pragma once

#include "tile.h"

namespace advmask::gpu {

// One head's rows in global memory.
struct GlobalRows {
  uint4* first;
  Index stride;

  __device__ uint4* chunk(Index row, int column) const { return first + row * stride + column; }
};

// A team, which is a warp or the block, clears rows `begin` up to `end`.
template <int D>
__device__ __forceinline__ void clear_rows(GlobalRows x, Index begin, Index end, unsigned member,
                                           unsigned team_size) {
  constexpr int kChunks = D / kChunk;
#pragma unroll 1
  for (Index row = begin + member / kChunks; row < end; row += team_size / kChunks) {
    *x.chunk(row, member % kChunks) = uint4{};
  }
}

template <int D>
struct HalfStrip {
  HalfTile tiles[D / kTile];
};

template <Format F, int D>
struct SumStrip {
  Tile tiles[D / kTile] = {};

  __device__ __forceinline__ void scale_rows(float upper, float lower) {
#pragma unroll
    for (Tile& tile : tiles) {
#pragma unroll
      for (int e = 0; e < 8; ++e) tile.at[e] *= side_of(e) ? lower : upper;
    }
  }

  // Writes the warp's strip of a head that has `rows` rows. A quad trades words until each lane
  // has 16 adjacent bytes, so stores fill whole sectors without a trip through shared memory.
  __device__ __forceinline__ void store(GlobalRows to, int rows) const {
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int row = kTile * warp() + row_on(side);
      uint4* const start = to.chunk(row, lane() % 4);
#pragma unroll
      for (int i = 0; i < D / kTile; i += 2) {
        const HalfTile left = narrow<F>(tiles[i]), right = narrow<F>(tiles[i + 1]);
        unsigned words[4] = {left.pairs[side], left.pairs[side + 2], right.pairs[side],
                             right.pairs[side + 2]};
        transpose_in_quad(words);
        if (row < rows) start[2 * i] = uint4{words[0], words[1], words[2], words[3]};
      }
    }
  }
};

template <Format F, int D>
class SharedStrip {
 public:
  // Starts to copy in the warp's strip. Rows whose bit in `wanted` is clear are not read and become
  // zeros, since 0 × whatever they held could be NaN.
  __device__ __forceinline__ void fetch(GlobalRows from, unsigned wanted) {
    constexpr int kRowsAtOnce = kWarp / kChunks;
    const int first = lane() / kChunks, column = lane() % kChunks;
    const uint4* source = from.chunk(kTile * warp() + first, column);
#pragma unroll
    for (int step = 0; step < kTile; step += kRowsAtOnce) {
      const bool is_wanted = (wanted >> first) & (1 << step);
      ptx::copy_async(&chunks_[place(first + step, column)], source, is_wanted);
      source += kRowsAtOnce * from.stride;
    }
  }

  __device__ __forceinline__ HalfStrip<D> load() const {
    HalfStrip<D> strip;
#pragma unroll
    for (int i = 0; i < D / kTile; ++i) ptx::load_matrices(strip.tiles[i].pairs, downwards(i));
    return strip;
  }

  // x · thisᵀ
  __device__ __forceinline__ Tile dot(const HalfStrip<D>& x) const {
    Tile sum = {};
#pragma unroll
    for (int i = 0; i < D / kTile; ++i) {
      unsigned b[4];
      ptx::load_matrices(b, across(i));
      multiply_add<F>(sum, x.tiles[i], b);
    }
    return sum;
  }

  // sum += weights · this
  __device__ __forceinline__ void add_weighted(const HalfTile& weights, SumStrip<F, D>& sum) const {
#pragma unroll
    for (int i = 0; i < D / kTile; ++i) {
      unsigned b[4];
      ptx::load_matrices_transposed(b, downwards(i));
      multiply_add<F>(sum.tiles[i], weights, b);
    }
  }

 private:
  static constexpr int kChunks = D / kChunk;

  // Chunks are permuted within a row, so that a column of eight covers all 32 banks.
  __device__ static unsigned place(unsigned row, unsigned column) {
    return row * kChunks + (column ^ (D == 32 ? row / 2 % 4 : row % 8));
  }

  // What this lane points at to load tile i's four 8×8 quarters, in either order.
  __device__ const uint4* downwards(int i) const {
    return in_tile(i, place(lane() % 16, lane() / 16));
  }
  __device__ const uint4* across(int i) const {
    return in_tile(i, place(lane() % 8 + lane() / 16 * 8, lane() / 8 % 2));
  }

  // In bytes, so that one register and an XOR serve every tile.
  __device__ const uint4* in_tile(int i, unsigned place_in_first) const {
    const unsigned offset = (16 * place_in_first) ^ (32 * i);
    return reinterpret_cast<const uint4*>(reinterpret_cast<const char*>(chunks_) + offset);
  }

  uint4 chunks_[kTile * kChunks];
};

}  // namespace advmask::gpu
