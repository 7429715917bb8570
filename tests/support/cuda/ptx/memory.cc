// Loads and stores, with the checks of bounds and alignment.
#include "races.h"

namespace {

Space space_of(u64 generic) {
  return generic >> 32 == SHARED_WINDOW >> 32  ? Space::shared
         : generic >> 32 == LOCAL_WINDOW >> 32 ? Space::local
                                               : Space::global;
}

// The memory that a lane's address is in. For local memory that is null.
Region* region_of(const Access& access, u64 address, int lane) {
  Block& block = *access.warp.block;
  auto crash = [&](const std::string& why) {
    access.warp.crash(ILLEGAL_ADDRESS, format("%u bytes at %#lx are ", access.size, address) + why,
                      access.instruction, lane);
  };
  if (access.space == Space::local) {
    if (address + access.size > block.kernel.local_bytes) crash("out of bounds of local memory");
    return nullptr;
  }
  if (access.space == Space::shared) {
    if (!block.shared->holds(address, access.size))
      crash(format("out of bounds of %lu bytes of shared memory", block.shared->size));
    return block.shared;
  }
  for (Region* region : block.recent)
    if (region && region->holds(address, access.size)) return region;
  Region* region = region_at(address);
  if (!region || !region->holds(address, access.size)) crash("out of bounds of global memory");
  if (region->device >= 0 && region->device != block.launch.device) crash("on another device");
  std::rotate(std::begin(block.recent), std::end(block.recent) - 1, std::end(block.recent));
  return block.recent[0] = region;
}

// Narrows an access to the lanes that use the same memory as its first, and finds their offsets.
void locate(Access& access, const u64* __restrict addresses) {
  const int first = __builtin_ctz(access.lanes);
  const u32 size = access.size;
  u64 window = 0, kept = ~0ull;
  if (access.space == Space::generic) {
    access.space = space_of(addresses[first]);
    window = access.space == Space::global ? 0 : addresses[first] >> 32 << 32;
  } else if (access.space != Space::global) {
    kept = ~0u;
  }
  u64 address = (addresses[first] & kept) - window;
  Region* region = access.region = region_of(access, address, first);
  u64 base = region ? region->address : 0,
      bytes = region ? region->size : access.warp.block->kernel.local_bytes;
  // Offsets take 32 bits, so they count from a start at most 2 GiB before the first lane's.
  access.start = std::max<s64>((address - base) >> 30 << 30, 1 << 30) - (1 << 30);
  const u64 origin = window + base + access.start;
  const u32 last = std::min<u64>(bytes - access.start - size, ~0u - 16),
            own = address - base - access.start;

  const Mask active = access.lanes;
  Mask inside = 0, misaligned = 0;
  u32 low = own, high = own, offsets[LANES];
  EACH_LANE(lane) {
    u64 offset = (addresses[lane] & kept) - origin;
    Mask bit =
        active & LANE_BITS.lanes[lane] & -Mask((u32(offset >> 32) == 0) & (u32(offset) <= last));
    inside |= bit;
    misaligned |= bit & -Mask((u32(addresses[lane]) & (size - 1)) != 0);
    offsets[lane] = bit ? u32(offset) : own;
    low = offsets[lane] < low ? offsets[lane] : low;
    high = offsets[lane] > high ? offsets[lane] : high;
  }
  if (misaligned) {
    int lane = __builtin_ctz(misaligned);
    access.warp.crash(MISALIGNED, format("%u bytes at %#lx are misaligned", size, addresses[lane]),
                      access.instruction, lane);
  }
  memcpy(access.offsets, offsets, sizeof offsets);
  access.lanes = inside;
  access.low = low;
  access.high = high;
}

template <u32 SIZE>
void scatter(u8* const* places, const Packet* data, Mask mask) {
  EACH_ACTIVE(lane, mask) memcpy(places[lane], data[lane].bytes, SIZE);
}
constexpr decltype(&scatter<1>) SCATTERS[] = {scatter<1>, scatter<2>, scatter<4>, scatter<8>,
                                              scatter<16>};

// Checks and counts an access, finds where each lane's bytes are, and stores the data if any.
void perform(Warp& warp, const Instruction& instruction, Space space, const u64* addresses,
             u32 size, Mask mask, const Packet* data, u32 manner, u8** __restrict places) {
  Block& block = *warp.block;
  for (Mask left = mask; left;) {
    Access access(warp, instruction, space, size, left, manner);
    locate(access, addresses);
    u8* bytes = access.region ? access.region->bytes + access.start : warp.local;
    u32 frame = access.region ? 0 : block.kernel.local_bytes;
    if (left == mask)
      EACH_LANE(lane) places[lane] = bytes + (access.offsets[lane] + lane * frame);
    else
      EACH_ACTIVE(lane, access.lanes) places[lane] = bytes + (access.offsets[lane] + lane * frame);
    bool checked = block.watch.races && access.region;
    if (!data && checked) check_read(access);
    if (data && checked) check_and_write(access, data);
    if (data && !checked) SCATTERS[__builtin_ctz(size)](places, data, access.lanes);
    if (block.watch.counts && !(manner & UNCOUNTED))
      count_access(block.counts, access.space, addresses, size, access.lanes, data);
    left &= ~access.lanes;
  }
}

}  // namespace

void load(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, u32 size,
          Mask mask, u8** places, u32 manner) {
  perform(warp, instruction, space, addresses, size, mask, nullptr, manner, places);
}

void store(Warp& warp, const Instruction& instruction, Space space, const u64* addresses, u32 size,
           Mask mask, const Packet* data, u32 manner) {
  u8* places[LANES];
  perform(warp, instruction, space, addresses, size, mask, data, manner, places);
}

void addresses_of(const Warp& warp, Operand base, s64 offset, u64* __restrict addresses) {
  const u64* wide = warp.at<u64>(base);
  const u32* narrow = warp.at<u32>(base);
  if (base.wide)
    EACH_LANE(lane) addresses[lane] = wide[lane] + offset;
  else
    EACH_LANE(lane) addresses[lane] = narrow[lane] + u32(offset);
}
