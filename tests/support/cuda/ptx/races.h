// The check for races.
#pragma once
#include "kernel.h"

// What some lanes of one instruction access in one region.
struct Access {
  Access(Warp& warp, const Instruction& instruction, Space space, u32 size, Mask lanes, u32 manner)
      : warp(warp),
        instruction(instruction),
        space(space),
        size(size),
        lanes(lanes),
        manner(manner) {}

  Warp& warp;
  const Instruction& instruction;
  Space space;
  u32 size;
  Mask lanes;
  u32 manner;
  Region* region;
  u64 start;           // within the region, of the offsets
  u32 offsets[LANES];  // those of the other lanes repeat the first's
  u32 low, high;       // the least and the greatest of them
};

void check_read(const Access&);
// Also stores the data, since each lane's check depends on what the lanes before it stored.
void check_and_write(const Access&, const Packet* data);
// Tells the check that a launch starts, or that a block's threads have all met.
void begin_launch(const Block&);
void forget_shared_reads();
