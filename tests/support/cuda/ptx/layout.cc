// Orders a kernel's basic blocks so that diverged lanes meet again, and packs its registers.
#include "kernel.h"

namespace {

struct BasicBlock {
  u32 start;
  std::vector<u32> successors, predecessors;
  int order = -1;        // in reverse postorder
  std::vector<int> key;  // the orders of the headers of the loops around it, and then its own
};

std::vector<BasicBlock> basic_blocks(std::vector<Instruction>& code) {
  code[0].leader = true;
  for (size_t pc = 0; pc + 1 < code.size(); pc++) {
    if (code[pc].flow == Flow::branch) code[code[pc].offset].leader = true;
    if (code[pc].flow == Flow::branch || code[pc].flow == Flow::exit) code[pc + 1].leader = true;
  }
  std::vector<BasicBlock> blocks;
  std::vector<u32> block_of;
  for (u32 pc = 0; pc < code.size(); pc++) {
    if (code[pc].leader) blocks.push_back({pc});
    block_of.push_back(blocks.size() - 1);
  }
  auto link = [&](u32 from, u32 to) {
    blocks[block_of[from]].successors.push_back(block_of[to]);
    blocks[block_of[to]].predecessors.push_back(block_of[from]);
  };
  for (u32 pc = 0; pc + 1 < code.size(); pc++) {
    bool leaves = code[pc].flow == Flow::branch || code[pc].flow == Flow::exit;
    if (code[pc].flow == Flow::branch) link(pc, code[pc].offset);
    if (code[pc + 1].leader && (!leaves || code[pc].guard.present)) link(pc, pc + 1);
  }
  return blocks;
}

void postorder(std::vector<BasicBlock>& blocks, u32 index, std::vector<u32>& done) {
  blocks[index].order = 0;
  for (u32 next : blocks[index].successors)
    if (blocks[next].order < 0) postorder(blocks, next, done);
  done.push_back(index);
}

// A block ranks after all that lead to it, and a loop's exits rank after its whole body. So lanes
// that are ahead wait where the others will join them, as they do on a GPU.
void rank_blocks(std::vector<Instruction>& code) {
  auto blocks = basic_blocks(code);
  std::vector<u32> order;
  postorder(blocks, 0, order);
  std::reverse(order.begin(), order.end());
  for (size_t i = 0; i < order.size(); i++) blocks[order[i]].order = i;
  for (u32 header : order) {
    int own = blocks[header].order;
    blocks[header].key.push_back(own);
    std::vector<u32> pending = blocks[header].predecessors;
    while (!pending.empty()) {
      BasicBlock& member = blocks[pending.back()];
      pending.pop_back();
      if (member.order <= own || (!member.key.empty() && member.key.back() == own)) continue;
      member.key.push_back(own);
      pending.insert(pending.end(), member.predecessors.begin(), member.predecessors.end());
    }
  }
  std::sort(order.begin(), order.end(),
            [&](u32 a, u32 b) { return blocks[a].key < blocks[b].key; });
  u32 rank = 0;
  for (u32 index : order) {
    u32 pc = blocks[index].start;
    do code[pc++].rank = rank++;
    while (pc < code.size() && !code[pc].leader);
  }
}

template <class Visit>
void each_register(Instruction& instruction, Visit visit) {
  if (instruction.guard.present && !instruction.guard.constant) visit(instruction.guard, false);
  for (int i = instruction.count; i--;)
    if (!instruction.operands[i].constant) visit(instruction.operands[i], i < instruction.outputs);
}

// PTX has a register for each value. Those that live within one basic block share their places,
// so that a warp's registers stay in the host's cache.
void place_registers(Kernel& kernel, u32 count) {
  struct Life {
    int block = -1, slot = -1;
    u32 last = 0;
    bool brief = false;
  };
  std::vector<Life> lives(count);
  int block = 0;
  for (u32 pc = 0; pc < kernel.code.size(); pc++) {
    Instruction& instruction = kernel.code[pc];
    block += instruction.leader;
    each_register(instruction, [&](Operand& operand, bool written) {
      Life& life = lives[operand.at];
      life.brief = life.block < 0 ? written : life.brief && life.block == block;
      // Lanes that a guard holds back keep what an earlier visit to this block left.
      if (life.block < 0 && instruction.guard.present) life.brief = false;
      life.block = block;
      life.last = pc;
    });
  }
  u32& slots = kernel.register_slots;
  for (; slots < std::size(SPECIALS); slots++) lives[slots].slot = slots;
  std::vector<int> free[2], dying[2];
  for (u32 pc = 0; pc < kernel.code.size(); pc++) {
    each_register(kernel.code[pc], [&](Operand& operand, bool) {
      Life& life = lives[operand.at];
      auto& spare = free[operand.wide];
      if (life.slot < 0 && life.brief && !spare.empty()) {
        life.slot = spare.back();
        spare.pop_back();
      } else if (life.slot < 0) {
        life.slot = slots;
        slots += 1 + operand.wide;
      }
      if (life.brief && life.last == pc) {
        life.brief = false;
        dying[operand.wide].push_back(life.slot);
      }
      operand.at = life.slot * sizeof(Slot);
    });
    for (int wide : {0, 1}) {
      free[wide].insert(free[wide].end(), dying[wide].begin(), dying[wide].end());
      dying[wide].clear();
    }
  }
}

}  // namespace

void lay_out(Kernel& kernel, u32 registers) {
  rank_blocks(kernel.code);
  place_registers(kernel, registers);
}
