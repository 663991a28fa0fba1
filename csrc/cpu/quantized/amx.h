// A tile's product on AMX. The layouts of layout.h are already the ones that it wants: a line of 16
// rows of x is one register, and a line of a panel is two.
#pragma once

#include "layout.h"

namespace advmask {
namespace {

// Holds this thread's tile registers for as long as it lives.
class Multiplier {
 public:
  static constexpr int kRows = 32;
  // Registers are always loaded whole. The extra rows' sums are never read.
  static constexpr Index kWordsReadPastEnd = kRows * kLineSteps;

  Multiplier() {
    struct alignas(64) {
      std::uint8_t palette = 1, start_row = 0, reserved[14] = {};
      std::uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      std::uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } const shapes;
    // GCC's intrinsic declares only the first eight bytes as read.
    asm volatile("ldtilecfg %0" : : "m"(shapes));
  }

  ~Multiplier() { _tile_release(); }

  template <class Write>
  ADVMASK_INLINE void run(Index rows, const Word* x, const PanelHeader& panel, Index lines,
                          Upcoming upcoming, Write write) const {
    Bits sums[kRows][2];
    fence(sums);
    if (rows > 16) multiply<true>(rows, x, panel, lines, upcoming, sums);
    else multiply<false>(rows, x, panel, lines, upcoming, sums);
    fence(sums);
    write(sums);
  }

 private:
  // Nor do its loads and stores declare the memory that they touch.
  ADVMASK_INLINE static void fence(void* sums) { asm volatile("" : : "r"(sums) : "memory"); }

  // Registers 0 to 3 hold the sums, 4 and 5 x, and 6 and 7 the weights.
  template <bool HasLowerHalf>
  ADVMASK_INLINE static void multiply(Index rows, const Word* x, const PanelHeader& panel,
                                      Index lines, Upcoming upcoming, Bits (*sums)[2]) {
    constexpr Index kXStride = 4 * kLineSteps, kPanelStride = 4 * kPanel;
    const Word* weights = panel.weights();
    _tile_loadd(0, panel.start, 0);
    _tile_loadd(1, panel.start + kLanes, 0);
    if (HasLowerHalf) {
      _tile_loadd(2, panel.start, 0);
      _tile_loadd(3, panel.start + kLanes, 0);
    }
    for (; lines > 0; --lines, x += rows * kLineSteps, weights += kLineSteps * kPanel) {
      _tile_loadd(4, x, kXStride);
      _tile_loadd(6, weights, kPanelStride);
      ADVMASK_TILE_PRODUCT(0, 4, 6);
      _tile_loadd(7, weights + kLanes, kPanelStride);
      ADVMASK_TILE_PRODUCT(1, 4, 7);
      if (HasLowerHalf) {
        _tile_loadd(5, x + 16 * kLineSteps, kXStride);
        ADVMASK_TILE_PRODUCT(2, 5, 6);
        ADVMASK_TILE_PRODUCT(3, 5, 7);
      }
      for (Index step = 0; step < kLineSteps; ++step) upcoming.fetch();
    }
    _tile_stored(0, &sums[0][0], kPanelStride);
    _tile_stored(1, &sums[0][1], kPanelStride);
    if (HasLowerHalf) {
      _tile_stored(2, &sums[16][0], kPanelStride);
      _tile_stored(3, &sums[16][1], kPanelStride);
    }
  }
};

}  // namespace
}  // namespace advmask
