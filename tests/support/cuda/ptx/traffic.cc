// Counts what a warp's access to memory would cost.
#include "kernel.h"

namespace {

constexpr u32 SECTOR = 32, BANKS = 32;

// Sorts the values and moves the distinct ones to the front. Returns how many those are.
u32 distinct(u64* values, u32 count) {
  if (!std::is_sorted(values, values + count)) std::sort(values, values + count);
  return std::unique(values, values + count) - values;
}

// The passes that shared memory needs for these lanes: the most words that any one bank holds.
u32 wavefronts(const u64* addresses, Mask mask) {
  u64 starts[LANES];
  u32 count = 0, words[BANKS] = {}, most = 0;
  // Accesses are aligned, so two that meet in any bank also meet in their first.
  EACH_ACTIVE(lane, mask) starts[count++] = u32(addresses[lane]) / 4;
  count = distinct(starts, count);
  for (u32 i = 0; i < count; i++) most = std::max(most, ++words[starts[i] % BANKS]);
  return most;
}

// A request is served in phases of 128 bytes: half a warp at a time for 8-byte accesses, and a
// quarter for 16-byte ones. Only lanes of the same phase can conflict.
void count_shared(Counts& counts, const u64* addresses, u32 size, Mask mask) {
  u32 lanes = std::min<u32>(LANES, 4 * BANKS / size);
  counts.shared_requests++;
  for (u32 first = 0; first < LANES; first += lanes)
    if (u32 passes = wavefronts(addresses, mask & ALL >> (LANES - lanes) << first)) {
      counts.shared_wavefronts += passes;
      counts.bank_conflicts += passes - 1;
    }
}

void count_global(Counts& counts, const u64* addresses, u32 size, Mask mask, bool writes) {
  u64 places[LANES];
  u32 count = 0, sectors = 0;
  EACH_ACTIVE(lane, mask) places[count++] = addresses[lane];
  count = distinct(places, count);
  for (u32 i = 0; i < count; i++) sectors += !i || places[i] / SECTOR != places[i - 1] / SECTOR;
  (writes ? counts.store_requests : counts.load_requests)++;
  (writes ? counts.store_sectors : counts.load_sectors) += sectors;
  (writes ? counts.least_store_sectors : counts.least_load_sectors) +=
      (count * size + SECTOR - 1) / SECTOR;
  (writes ? counts.store_bytes : counts.load_bytes) += count * size;
}

}  // namespace

void count_access(Counts& counts, Space space, const u64* addresses, u32 size, Mask mask,
                  bool writes) {
  if (space == Space::shared) return count_shared(counts, addresses, size, mask);
  if (space == Space::global) return count_global(counts, addresses, size, mask, writes);
  counts.local_requests++;
  counts.local_bytes += size * __builtin_popcount(mask);
}
