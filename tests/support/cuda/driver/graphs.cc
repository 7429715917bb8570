// Graphs. Of the nodes that are ready, the last one added runs first, and nodes with no path
// between them are checked for races as the blocks of one launch are.
#include "driver.h"

// These names also stand for older forms, which cuGetProcAddress still gives out.
#undef cuGraphAddKernelNode
#undef cuGraphExecKernelNodeSetParams
#undef cuGraphExecUpdate

struct CUgraphNode_st {
  CUgraph graph;
  size_t index;
  CUgraphNodeType type;
  std::vector<size_t> after;
  std::shared_ptr<Action> action;
};

struct CUgraph_st {
  u64 serial = ++ticks;
  std::vector<CUgraphNode> nodes;
};

// The order in which nodes run, and for each the earlier ones that it does not depend on.
struct Schedule {
  std::vector<size_t> order;
  std::vector<std::vector<size_t>> unordered;
  std::vector<bool> settled;  // whether all before it is ordered before it and all after it
};

struct CUgraphExec_st {
  u64 source;
  std::vector<CUgraphNode_st> nodes;
  std::shared_ptr<Schedule> schedule;
  CUcontext context;
  Mark last_launch;
};

namespace {

std::shared_ptr<Schedule> schedule_of(const std::vector<CUgraphNode_st>& nodes) {
  size_t count = nodes.size(), words = count / 64 + 1;
  std::vector<std::vector<size_t>> dependents(count);
  std::vector<size_t> missing(count), ready;
  for (auto& node : nodes) {
    for (size_t before : node.after) dependents[before].push_back(node.index);
    if (!(missing[node.index] = node.after.size())) ready.push_back(node.index);
  }
  auto schedule = std::make_shared<Schedule>();
  std::vector<u64> ancestors(count * words), done(words);
  while (!ready.empty()) {
    size_t index = ready.back();
    ready.pop_back();
    u64* own = &ancestors[index * words];
    auto& unordered = schedule->unordered.emplace_back();
    for (size_t word = 0; word < words; word++)
      for (u64 bits = done[word] & ~own[word]; bits; bits &= bits - 1)
        unordered.push_back(64 * word + __builtin_ctzll(bits));
    schedule->order.push_back(index);
    own[index / 64] |= 1ull << index % 64;
    done[index / 64] |= 1ull << index % 64;
    for (size_t next : dependents[index]) {
      for (size_t word = 0; word < words; word++) ancestors[next * words + word] |= own[word];
      if (!--missing[next]) ready.push_back(next);
    }
  }
  std::vector<size_t> position(count);
  for (size_t i = 0; i < count; i++) position[schedule->order[i]] = i;
  schedule->settled.resize(count);
  for (size_t i = count, earliest = count; i--;) {
    for (size_t other : schedule->unordered[i]) earliest = std::min(earliest, position[other]);
    schedule->settled[i] = earliest >= i;
  }
  return schedule;
}

void run_graph(const Schedule& schedule, const std::vector<std::shared_ptr<Action>>& actions) {
  std::vector<Interval> ran(actions.size()), concurrent;
  struct Inside {
    Inside() { in_graph = true; }
    ~Inside() { in_graph = false; }
  } inside;
  for (size_t i = 0; i < schedule.order.size(); i++) {
    size_t index = schedule.order[i];
    if (schedule.settled[i]) forget_global_reads();
    concurrent.clear();
    for (size_t other : schedule.unordered[i]) concurrent.push_back(ran[other]);
    ran[index].begin = ticks + 1;
    if (*actions[index]) (*actions[index])(concurrent);
    ran[index].end = ticks + 1;
  }
}

CUresult add_node(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies, size_t count,
                  CUgraphNodeType type, Action action) {
  TRY(valid(graph));
  CUgraphNode_st added{graph, graph->nodes.size(), type, {}, std::make_shared<Action>(action)};
  for (size_t i = 0; i < count; i++) {
    TRY(valid(dependencies[i]));
    if (dependencies[i]->graph != graph ||
        std::count(dependencies, dependencies + i, dependencies[i]))
      return misuse("a dependency is of another graph, or is named twice");
    added.after.push_back(dependencies[i]->index);
  }
  graph->nodes.push_back(*node =
                             Handles<CUgraphNode_st>::add(std::make_shared<CUgraphNode_st>(added)));
  return CUDA_SUCCESS;
}

// The node must still be in the graph that was instantiated, so that graph must still exist.
CUresult replace_action(CUgraphExec exec, CUgraphNode node, CUgraphNodeType type, Action action) {
  TRY(valid(exec) ?: valid(node));
  if (node->graph->serial != exec->source || node->index >= exec->nodes.size() ||
      node->type != type)
    return misuse("that is no such node of the instantiated graph");
  exec->nodes[node->index].action = std::make_shared<Action>(action);
  return CUDA_SUCCESS;
}

CUresult copy_node_action(const CUDA_MEMCPY3D& copy, Action& action) {
  if (copy.Height != 1 || copy.Depth != 1 || !copy.WidthInBytes || copy.srcY || copy.srcZ ||
      copy.dstY || copy.dstZ)
    return misuse("the stand-in copies only one row, which must not be empty");
  auto side = [](CUmemorytype type) {
    return type == CU_MEMORYTYPE_HOST     ? Side::host
           : type == CU_MEMORYTYPE_DEVICE ? Side::device
                                          : Side::either;
  };
  u64 to = copy.dstMemoryType == CU_MEMORYTYPE_HOST ? u64(copy.dstHost) : copy.dstDevice;
  u64 from = copy.srcMemoryType == CU_MEMORYTYPE_HOST ? u64(copy.srcHost) : copy.srcDevice;
  return copy_action(to + copy.dstXInBytes, side(copy.dstMemoryType), from + copy.srcXInBytes,
                     side(copy.srcMemoryType), copy.WidthInBytes, action);
}

CUresult fill_node_action(const CUDA_MEMSET_NODE_PARAMS& fill, Action& action) {
  if (fill.height != 1 || !fill.width ||
      (fill.elementSize != 1 && fill.elementSize != 2 && fill.elementSize != 4))
    return misuse("the stand-in fills only one row, of elements of 1, 2 or 4 bytes");
  return fill_action(fill.dst, fill.value, fill.elementSize, fill.width, action);
}

CUresult instantiate(CUgraphExec* exec, CUgraph graph) {
  TRY(valid(graph));
  CUgraphExec_st made{graph->serial};
  for (CUgraphNode node : graph->nodes) made.nodes.push_back(*node);
  made.schedule = schedule_of(made.nodes);
  made.context = current_context();
  *exec = Handles<CUgraphExec_st>::add(std::make_shared<CUgraphExec_st>(made));
  return CUDA_SUCCESS;
}

// The newer struct only adds fields at the end.
const CUDA_KERNEL_NODE_PARAMS_v1* older(const CUDA_KERNEL_NODE_PARAMS_v2* given) {
  return reinterpret_cast<const CUDA_KERNEL_NODE_PARAMS_v1*>(given);
}

}  // namespace

CUresult cuGraphCreate(CUgraph* graph, unsigned flags) {
  ENTER(INIT);
  if (flags) return misuse("the flags must be 0");
  *graph = Handles<CUgraph_st>::add(std::make_shared<CUgraph_st>());
  return CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph graph) {
  ENTER(INIT);
  TRY(valid(graph));
  for (CUgraphNode node : graph->nodes) destroy(node);
  return destroy(graph);
}

CUresult cuGraphAddEmptyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                             size_t count) {
  ENTER(INIT);
  return add_node(node, graph, dependencies, count, CU_GRAPH_NODE_TYPE_EMPTY, nullptr);
}

EXPORT CUresult cuGraphAddKernelNode(CUgraphNode* node, CUgraph graph,
                                     const CUgraphNode* dependencies, size_t count,
                                     const CUDA_KERNEL_NODE_PARAMS_v1* launch) {
  ENTER(CONTEXT);
  Action action;
  TRY(launch_action(*launch, action));
  return add_node(node, graph, dependencies, count, CU_GRAPH_NODE_TYPE_KERNEL, action);
}

CUresult cuGraphAddKernelNode_v2(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                                 size_t count, const CUDA_KERNEL_NODE_PARAMS* launch) {
  return cuGraphAddKernelNode(node, graph, dependencies, count, older(launch));
}

CUresult cuGraphAddMemcpyNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_MEMCPY3D* copy, CUcontext) {
  ENTER(CONTEXT);
  Action action;
  TRY(copy_node_action(*copy, action));
  return add_node(node, graph, dependencies, count, CU_GRAPH_NODE_TYPE_MEMCPY, action);
}

CUresult cuGraphAddMemsetNode(CUgraphNode* node, CUgraph graph, const CUgraphNode* dependencies,
                              size_t count, const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  ENTER(CONTEXT);
  Action action;
  TRY(fill_node_action(*fill, action));
  return add_node(node, graph, dependencies, count, CU_GRAPH_NODE_TYPE_MEMSET, action);
}

EXPORT CUresult cuGraphInstantiate_v2(CUgraphExec* exec, CUgraph graph, CUgraphNode*, char*,
                                      size_t) {
  ENTER(CONTEXT);
  return instantiate(exec, graph);
}

CUresult cuGraphInstantiateWithFlags(CUgraphExec* exec, CUgraph graph, unsigned long long) {
  ENTER(CONTEXT);
  return instantiate(exec, graph);
}

CUresult cuGraphExecDestroy(CUgraphExec exec) {
  ENTER(INIT);
  return destroy(exec);
}

// A launch runs the nodes as they are now, after the graph's earlier launches on any stream.
CUresult cuGraphLaunch(CUgraphExec exec, CUstream stream) {
  ENTER(CONTEXT);
  TRY(valid(exec) ?: resolve(stream));
  if (exec->context != stream->context)
    return misuse("the graph was instantiated in another context than the stream's");
  std::vector<std::shared_ptr<Action>> actions;
  for (auto& node : exec->nodes) actions.push_back(node.action);
  enqueue(stream, [actions, schedule = exec->schedule](auto&) { run_graph(*schedule, actions); },
          {exec->last_launch});
  exec->last_launch = stream->end();
  return CUDA_SUCCESS;
}

EXPORT CUresult cuGraphExecKernelNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                               const CUDA_KERNEL_NODE_PARAMS_v1* launch) {
  ENTER(CONTEXT);
  Action action;
  TRY(launch_action(*launch, action));
  return replace_action(exec, node, CU_GRAPH_NODE_TYPE_KERNEL, action);
}

CUresult cuGraphExecKernelNodeSetParams_v2(CUgraphExec exec, CUgraphNode node,
                                           const CUDA_KERNEL_NODE_PARAMS* launch) {
  return cuGraphExecKernelNodeSetParams(exec, node, older(launch));
}

CUresult cuGraphExecMemcpyNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_MEMCPY3D* copy, CUcontext) {
  ENTER(CONTEXT);
  Action action;
  TRY(copy_node_action(*copy, action));
  return replace_action(exec, node, CU_GRAPH_NODE_TYPE_MEMCPY, action);
}

CUresult cuGraphExecMemsetNodeSetParams(CUgraphExec exec, CUgraphNode node,
                                        const CUDA_MEMSET_NODE_PARAMS* fill, CUcontext) {
  ENTER(CONTEXT);
  Action action;
  TRY(fill_node_action(*fill, action));
  return replace_action(exec, node, CU_GRAPH_NODE_TYPE_MEMSET, action);
}

EXPORT CUresult cuGraphExecUpdate(CUgraphExec exec, CUgraph graph, CUgraphNode* culprit,
                                  CUgraphExecUpdateResult* result) {
  ENTER(CONTEXT);
  TRY(valid(exec) ?: valid(graph));
  *culprit = nullptr;
  *result = graph->nodes.size() == exec->nodes.size() ? CU_GRAPH_EXEC_UPDATE_SUCCESS
                                                      : CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
  for (size_t i = 0; !*result && i < exec->nodes.size(); i++) {
    if (graph->nodes[i]->after != exec->nodes[i].after)
      *result = CU_GRAPH_EXEC_UPDATE_ERROR_TOPOLOGY_CHANGED;
    else if (graph->nodes[i]->type != exec->nodes[i].type)
      *result = CU_GRAPH_EXEC_UPDATE_ERROR_NODE_TYPE_CHANGED;
    if (*result) *culprit = graph->nodes[i];
  }
  if (*result) return CUDA_ERROR_GRAPH_EXEC_UPDATE_FAILURE;
  for (CUgraphNode node : graph->nodes) exec->nodes[node->index].action = node->action;
  return CUDA_SUCCESS;
}

CUresult cuGraphExecUpdate_v2(CUgraphExec exec, CUgraph graph, CUgraphExecUpdateResultInfo* info) {
  info->errorFromNode = nullptr;
  return cuGraphExecUpdate(exec, graph, &info->errorNode, &info->result);
}
