// ld, st, atomics and cp.async.
#include "decoder.h"

namespace {

Space space_named(Decoder& d) {
  constexpr Space SPACES[] = {Space::generic, Space::global, Space::global, Space::shared,
                              Space::shared,  Space::local,  Space::local};
  return SPACES[1 + d.choose({"global", "const", "shared", "shared::cta", "local", "param"})];
}

// Takes the hints, which change no result, and tells how the access is to be checked.
u32 manner_named(Decoder& d) {
  d.choose({"ca", "cg", "cs", "lu", "cv", "wb", "wt"});
  d.choose({"L1::evict_normal", "L1::evict_first", "L1::evict_last", "L1::no_allocate"});
  d.choose({"L2::64B", "L2::128B", "L2::256B"});
  d.choose({"cta", "gpu", "sys"});
  if (d.choose({"volatile", "relaxed", "acquire", "release", "acq_rel"}) >= 0) return ATOMIC;
  return d.take("nc") ? NONCOHERENT : PLAIN;
}

// The operands are the elements and then the address. A register may be wider than its element.
template <class T>
void load_elements(Warp& warp, const Instruction& instruction, Mask mask) {
  u64 addresses[LANES];
  u8* places[LANES];
  addresses_of(warp, instruction.operands[instruction.outputs], instruction.offset, addresses);
  load(warp, instruction, instruction.space, addresses, instruction.size, mask, places,
       instruction.mode);
  for (int i = 0; i < instruction.outputs; i++) {
    Operand to = instruction.operands[i];
    auto element = [&](int lane) { return reinterpret_cast<T*>(places[lane])[i]; };
    if (to.wide) {
      EACH_ACTIVE(lane, mask) warp.at<u64>(to)[lane] = element(lane);
      continue;
    }
    u32 scratch[LANES], *values = mask == ALL ? warp.at<u32>(to) : scratch;
#pragma GCC unroll 8
    EACH_LANE(lane) values[lane] = element(lane);
    if (mask != ALL) warp.put(to, scratch, mask);
  }
}

template <class T>
void store_elements(Warp& warp, const Instruction& instruction, Mask mask) {
  u64 addresses[LANES];
  Packet data[LANES];
  int count = instruction.count - 1;
  addresses_of(warp, instruction.operands[count], instruction.offset, addresses);
  for (int i = 0; i < count; i++) {
    Operand from = instruction.operands[i];
    const u8* values = warp.at<u8>(from);
    const u32 step = from.wide ? 8 : 4;
#pragma GCC unroll 8
    EACH_LANE(lane) memcpy(data[lane].bytes + i * sizeof(T), values + lane * step, sizeof(T));
  }
  store(warp, instruction, instruction.space, addresses, instruction.size, mask, data,
        instruction.mode);
}

template <class T>
void load_parameter(Warp& warp, const Instruction& instruction, Mask mask) {
  const auto& parameters = warp.block->launch.parameters;
  if (u64(instruction.offset) + instruction.size > parameters.size())
    warp.crash(ILLEGAL_ADDRESS, "a read is out of bounds of the parameters", instruction, 0);
  for (int i = 0; i < instruction.outputs; i++) {
    Operand to = instruction.operands[i];
    T value = reinterpret_cast<const T*>(&parameters[instruction.offset])[i];
    if (mask == ALL && to.wide) std::fill_n(warp.at<u64>(to), LANES, value);
    else
      EACH_ACTIVE(lane, mask) warp.set(to, lane, value);
  }
}

template <class Pick>
Handler by_element(Type t, Pick pick) {
  if (t.bits == 64) return pick(u64{});
  if (t.kind == 's') return t.bits == 32 ? pick(s32{}) : t.bits == 16 ? pick(s16{}) : pick(s8{});
  return t.bits == 32 ? pick(u32{}) : t.bits == 16 ? pick(u16{}) : pick(u8{});
}

void load_or_store(Decoder& d) {
  bool loads = d.opcode != "st";
  Space space = space_named(d);
  u32 manner = manner_named(d), count = 1 << (1 + d.choose({"v2", "v4"}));
  Type t = d.type();
  std::vector<Operand> elements;
  for (Text part : d.parts(!loads)) elements.push_back(d.value(part, t));
  u32 size = count * t.bits / 8;
  d.require(elements.size() == count && size <= sizeof(Packet));
  if (s64 offset =
          loads && space == Space::local && d.argument(1)[1] != '%' ? d.kernel_parameter(1) : -1;
      offset >= 0) {
    Instruction& instruction =
        d.emit(by_element(t, []<class T>(T) { return load_parameter<T>; }), elements, {});
    instruction.offset = offset;
    instruction.size = size;
    return;
  }
  auto [base, offset] = d.address(loads);
  if (!loads) elements.push_back(base);
  Instruction& instruction =
      loads ? d.emit(by_element(t, []<class T>(T) { return load_elements<T>; }), elements, {base})
            : d.emit(by_element({'u', t.bits}, []<class T>(T) { return store_elements<T>; }), {},
                     elements);
  instruction.space = space;
  instruction.size = size;
  instruction.offset = offset;
  instruction.mode = manner;
}

enum Atomic { ADD, MIN, MAX, AND, OR, XOR, EXCHANGE, COMPARE_AND_SWAP, INCREMENT, DECREMENT };

template <class T>
T combine(Atomic operation, T old, T b, T c) {
  switch (operation) {
    case ADD: return old + b;
    case MIN: return std::min(old, b);
    case MAX: return std::max(old, b);
    case AND: return old & b;
    case OR: return old | b;
    case XOR: return old ^ b;
    case EXCHANGE: return b;
    case COMPARE_AND_SWAP: return old == b ? c : old;
    case INCREMENT: return old >= b ? 0 : old + 1;
    default: return old == 0 || old > b ? b : old - 1;
  }
}

// Lanes go from the last to the first, since a GPU promises no order.
template <class T>
void update_atomically(Warp& warp, const Instruction& instruction, Mask mask) {
  auto& operands = instruction.operands;
  u64 addresses[LANES];
  u8* places[LANES];
  Packet data[LANES];
  addresses_of(warp, operands[1], instruction.offset, addresses);
  for (int lane = LANES; lane--;) {
    if (!(mask >> lane & 1)) continue;
    load(warp, instruction, instruction.space, addresses, sizeof(T), 1u << lane, places,
         ATOMIC | UNCOUNTED);
    T old = *reinterpret_cast<T*>(places[lane]);
    *reinterpret_cast<T*>(data[lane].bytes) = combine<T>(
        Atomic(instruction.mode), old, warp.get(operands[2], lane), warp.get(operands[3], lane));
    store(warp, instruction, instruction.space, addresses, sizeof(T), 1u << lane, data,
          ATOMIC | UNCOUNTED);
    warp.set(operands[0], lane, old);
  }
  if (warp.block->watch.counts)
    count_access(warp.block->counts,
                 instruction.space == Space::generic ? Space::global : instruction.space, addresses,
                 sizeof(T), mask, true);
}

void atomic(Decoder& d) {
  Space space = space_named(d);
  manner_named(d);
  Type t = d.type();
  if (!t.integer()) throw BadPtx{"an atomic on floats makes results differ from run to run"};
  int operation = d.choose({"add", "min", "max", "and", "or", "xor", "exch", "cas", "inc", "dec"});
  d.require(operation >= 0);
  bool returns = d.opcode == "atom";
  auto [base, offset] = d.address(returns);
  Instruction& instruction = d.emit(by_integer(t, []<class T>(T) { return update_atomically<T>; }),
                                    {returns ? d.out(0) : d.temporary(t.bits == 64)},
                                    {base, d.in(returns + 1, t), d.in(d.arguments() - 1, t)});
  instruction.space = space;
  instruction.offset = offset;
  instruction.mode = operation;
}

// The destination holds garbage from now until the copy is waited for.
void start_copy(Warp& warp, const Instruction& instruction, Mask mask) {
  AsyncCopy& copy = warp.copies.emplace_back();
  copy.instruction = &instruction;
  copy.lanes = mask;
  std::copy_n(warp.committed, LANES, copy.group);
  u64 from[LANES];
  addresses_of(warp, instruction.operands[0], instruction.offset, copy.to);
  addresses_of(warp, instruction.operands[1], s32(instruction.mode), from);
  const u32* wanted = warp.at<u32>(instruction.operands[2]);
  Mask whole = 0, some = 0;
  EACH_ACTIVE(lane, mask) {
    if (wanted[lane] > instruction.size)
      warp.crash(ILLEGAL_INSTRUCTION, "src-size exceeds cp-size", instruction, lane);
    if (wanted[lane] && from[lane] % instruction.size)
      warp.crash(MISALIGNED, "the source is misaligned", instruction, lane);
    whole |= Mask(wanted[lane] == instruction.size) << lane;
    some |= Mask(wanted[lane] > 0) << lane;
  }
  u8* places[LANES];
  load(warp, instruction, Space::global, from, instruction.size, whole, places, UNCOUNTED);
  EACH_ACTIVE(lane, whole) memcpy(copy.data[lane].bytes, places[lane], instruction.size);
  EACH_ACTIVE(lane, some & ~whole) {
    for (u32 i = 0; i < wanted[lane]; i++, from[lane]++) {
      load(warp, instruction, Space::global, from, 1, 1u << lane, places, UNCOUNTED);
      copy.data[lane].bytes[i] = *places[lane];
    }
    from[lane] -= wanted[lane];
  }
  if (some && warp.block->watch.counts)
    count_access(warp.block->counts, Space::global, from, instruction.size, some, false);
  Packet garbage[LANES];
  memset(garbage, GARBAGE, sizeof garbage);
  store(warp, instruction, Space::shared, copy.to, instruction.size, mask, garbage, UNCOUNTED);
}

void commit_copies(Warp& warp, const Instruction&, Mask mask) {
  EACH_ACTIVE(lane, mask) warp.committed[lane]++;
}

void await_copies(Warp& warp, const Instruction& instruction, Mask mask) {
  for (AsyncCopy& copy : warp.copies) {
    Mask due = 0;
    EACH_ACTIVE(lane, mask & copy.lanes)
      due |= Mask(warp.committed[lane] - copy.group[lane] > instruction.mode) << lane;
    store(warp, *copy.instruction, Space::shared, copy.to, copy.instruction->size, due, copy.data,
          PLAIN);
    copy.lanes &= ~due;
  }
  std::erase_if(warp.copies, [](const AsyncCopy& copy) { return !copy.lanes; });
}

void copy_async(Decoder& d) {
  d.require(d.take("async"));
  if (d.take("commit_group")) {
    d.emit(commit_copies, {}, {});
  } else if (d.take("wait_group")) {
    d.emit(await_copies, {}, {}).mode = d.number(d.argument(0));
  } else if (d.take("wait_all")) {
    d.emit(commit_copies, {}, {});
    d.emit(await_copies, {}, {});
  } else {
    int level = d.choose({"ca", "cg"});
    s64 size = d.number(d.argument(2));
    d.choose({"L2::64B", "L2::128B", "L2::256B"});
    d.require(d.choose({"shared", "shared::cta"}) >= 0 && d.take("global") && level >= 0);
    d.require(size == 16 || (level == 0 && (size == 4 || size == 8)));
    // The last argument may instead be a predicate that says to ignore the source.
    d.require(!d.argument(d.arguments() - 1).starts_with("%p"));
    auto [to, to_offset] = d.address(0);
    auto [from, from_offset] = d.address(1);
    Instruction& instruction = d.emit(start_copy, {}, {to, from, d.in(d.arguments() - 1, B32)});
    instruction.size = size;
    instruction.offset = to_offset;
    instruction.mode = from_offset;
  }
}

// A hint, which never faults.
void prefetch(Decoder& d) {
  space_named(d);
  d.require(d.choose({"L1", "L2"}) >= 0);
  d.emit([](Warp&, const Instruction&, Mask) {}, {}, {});
}

const Opcodes TRANSFERS{
    {"ld", load_or_store}, {"ldu", load_or_store}, {"st", load_or_store},  {"atom", atomic},
    {"red", atomic},       {"cp", copy_async},     {"prefetch", prefetch},
};

}  // namespace
