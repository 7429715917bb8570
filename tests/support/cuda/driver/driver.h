// The state of the stand-in for libcuda, and what its entry points share.
#pragma once
#pragma GCC visibility push(default)
#include <cuda.h>
#pragma GCC visibility pop

#include <deque>
#include <functional>
#include <mutex>
#include <utility>

#include "../ptx/machine.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

// The settings that tests change. control.py describes them.
s64 setting(const char* name);
// Adds a line of JSON to what `counted()` reads, if one is open.
void log(const std::string& json);

// Holds the lock for an entry point, counts the call, and says whether it is to fail.
struct Call {
  enum Needs { NOTHING, INIT, CONTEXT };
  Call(const char* function, Needs);
  std::lock_guard<std::recursive_mutex> lock;
  CUresult status = CUDA_SUCCESS;
};
#define ENTER(needs)                \
  Call call(__func__, Call::needs); \
  if (call.status) return call.status
#define TRY(...) \
  if (CUresult status_ = (__VA_ARGS__)) return status_
// Reports a call that no correct program makes, and gives the error that the driver would.
CUresult misuse(const std::string& why, CUresult = CUDA_ERROR_INVALID_VALUE);

// The objects of one type that have been created and not destroyed.
template <class T>
struct Handles {
  static auto& all() {
    static auto& live = *new std::map<T*, std::shared_ptr<T>>;
    return live;
  }
  static T* add(std::shared_ptr<T> object) {
    return all().emplace(object.get(), object).first->first;
  }
};
template <class T>
CUresult valid(T* handle) {
  return Handles<T>::all().count(handle)
             ? CUDA_SUCCESS
             : misuse("a handle is not valid", CUDA_ERROR_INVALID_HANDLE);
}
template <class T>
CUresult destroy(T* handle) {
  TRY(valid(handle));
  Handles<T>::all().erase(handle);
  return CUDA_SUCCESS;
}

// A kernel, copy or fill. It is given what ran before it without being ordered before it.
using Action = std::function<void(const std::vector<Interval>& concurrent)>;

// A point in a stream: its first `count` pieces of work.
struct Mark {
  std::shared_ptr<CUstream_st> stream;
  u64 count = 0;
};

struct CUstream_st : std::enable_shared_from_this<CUstream_st> {
  struct Work {
    std::vector<Mark> after;
    Action action;
  };
  Mark end() { return {shared_from_this(), done + pending.size()}; }

  CUcontext context;
  unsigned flags = 0;
  std::deque<Work> pending;
  u64 done = 0, polled = 0;
};

// A device's primary context. The stand-in has no others.
struct CUctx_st {
  int device;
  int references = 0;
  CUresult error = CUDA_SUCCESS;  // once set, every call fails with it
  CUresult doom = CUDA_SUCCESS;   // the error that the next work to be queued dies of
  u64 used_bytes = 0;
  std::vector<std::shared_ptr<CUstream_st>> streams;  // the first is the legacy default stream
};
constexpr int MOST_DEVICES = 8;
CUcontext primary_context(int device);
CUcontext current_context();
extern bool initialized;

int device_attribute(CUdevice_attribute);

// Replaces a default stream's handle by the stream, and checks any other.
CUresult resolve(CUstream&);
void enqueue(CUstream, Action, std::vector<Mark> after = {});
void finish(CUcontext);
// Runs the stream's work and counts a wait.
CUresult wait_for(CUstream);

struct Allocation {
  enum Kind { DEVICE, MANAGED, PINNED, REGISTERED } kind;
  CUcontext context;
  Region region;
};
CUresult allocate(Allocation::Kind, u64 size, CUdeviceptr* address);
void release(CUdeviceptr);
Allocation* allocation_at(u64 address);

// What an end of a copy is said to be.
enum class Side { host, device, either };
CUresult copy_action(u64 to, Side, u64 from, Side, u64 size, Action&);
CUresult fill_action(u64 to, u32 value, u32 element_bytes, u64 count, Action&);
CUresult launch_action(const CUDA_KERNEL_NODE_PARAMS_v1&, Action&);
CUcontext context_of(CUfunction);
// Whether the action that is running is a node of a graph.
inline bool in_graph = false;
