// Copies and fills, which wait only where the driver's "API synchronization behavior" says so.
#include "driver.h"

namespace {

CUresult check_end(u64 address, Side side, u64 size) {
  Allocation* allocation = allocation_at(address);
  if (!allocation)
    return side == Side::device ? misuse(format("%#lx is not a device's address", address))
                                : CUDA_SUCCESS;
  if (side == Side::host && allocation->kind == Allocation::DEVICE)
    return misuse("a host pointer is a device's address");
  if (!allocation->region.holds(address, size))
    return misuse(format("%lu bytes at %#lx overrun their allocation", size, address));
  return CUDA_SUCCESS;
}

// Where an end of a copy is when the copy runs, by which time its memory may have been freed.
u8* bytes_at(u64 address, u64 size, bool allocated, bool writes,
             const std::vector<Interval>& concurrent) {
  if (!allocated) return reinterpret_cast<u8*>(address);
  Region* region = region_at(address);
  if (!region || !region->holds(address, size))
    throw Crash{ILLEGAL_ADDRESS, "a copy or fill uses memory that was freed"};
  if (in_graph && setting("races")) check_transfer(*region, address, size, writes, concurrent);
  return region->bytes + (address - region->address);
}

bool on_device(u64 address) {
  Allocation* allocation = allocation_at(address);
  return allocation && allocation->kind == Allocation::DEVICE;
}

CUresult copy(u64 to, Side to_side, u64 from, Side from_side, u64 size, CUstream stream,
              bool asynchronous) {
  TRY(resolve(stream));
  if (!size) return CUDA_SUCCESS;
  Action action;
  bool pageable_source = !allocation_at(from), pageable_destination = !allocation_at(to);
  if (pageable_source && !pageable_destination) {
    // Pageable memory is staged before the call returns, but the transfer may still be to come.
    TRY(check_end(from, from_side, size));
    if (!asynchronous) TRY(wait_for(stream));
    auto staged = std::make_shared<std::string>(reinterpret_cast<const char*>(from), size);
    TRY(copy_action(to, to_side, u64(staged->data()), Side::host, size, action));
    enqueue(stream, [staged, action](auto& concurrent) { action(concurrent); });
    return CUDA_SUCCESS;
  }
  TRY(copy_action(to, to_side, from, from_side, size, action));
  enqueue(stream, action);
  bool waits = pageable_destination || (!asynchronous && !(on_device(to) && on_device(from)));
  return waits ? wait_for(stream) : CUDA_SUCCESS;
}

CUresult fill(u64 to, u32 value, u32 element_bytes, u64 count, CUstream stream) {
  Action action;
  TRY(resolve(stream));
  if (!count) return CUDA_SUCCESS;
  TRY(fill_action(to, value, element_bytes, count, action));
  enqueue(stream, action);
  return CUDA_SUCCESS;
}

}  // namespace

CUresult copy_action(u64 to, Side to_side, u64 from, Side from_side, u64 size, Action& action) {
  TRY(check_end(to, to_side, size) ?: check_end(from, from_side, size));
  if (to != from && std::max(to, from) - std::min(to, from) < size)
    return misuse("the source and the destination overlap");
  const char* kind = on_device(to)     ? (on_device(from) ? "device_copies" : "uploads")
                     : on_device(from) ? "downloads"
                                       : "host_copies";
  bool to_allocated = allocation_at(to), from_allocated = allocation_at(from);
  action = [=](auto& concurrent) {
    u8* source = bytes_at(from, size, from_allocated, false, concurrent);
    memmove(bytes_at(to, size, to_allocated, true, concurrent), source, size);
    log(format(R"({"list": "%s", "bytes": %lu})", kind, size));
  };
  return CUDA_SUCCESS;
}

CUresult fill_action(u64 to, u32 value, u32 element_bytes, u64 count, Action& action) {
  u64 size = count * element_bytes;
  TRY(check_end(to, Side::device, size));
  if (to % element_bytes) return misuse("the address is misaligned");
  action = [=](auto& concurrent) {
    u8* bytes = bytes_at(to, size, true, true, concurrent);
    memcpy(bytes, &value, element_bytes);
    for (u64 done = element_bytes; done < size; done *= 2)
      memcpy(bytes + done, bytes, std::min(done, size - done));
    log(format(R"({"list": "fills", "bytes": %lu})", size));
  };
  return CUDA_SUCCESS;
}

#define COPY(name, To, to_side, From, from_side)                                           \
  CUresult name(To to, From from, size_t size) {                                           \
    ENTER(CONTEXT);                                                                        \
    return copy(u64(to), Side::to_side, u64(from), Side::from_side, size, nullptr, false); \
  }                                                                                        \
  CUresult name##Async(To to, From from, size_t size, CUstream stream) {                   \
    ENTER(CONTEXT);                                                                        \
    return copy(u64(to), Side::to_side, u64(from), Side::from_side, size, stream, true);   \
  }
COPY(cuMemcpy, CUdeviceptr, either, CUdeviceptr, either)
COPY(cuMemcpyHtoD, CUdeviceptr, device, const void*, host)
COPY(cuMemcpyDtoH, void*, host, CUdeviceptr, device)
COPY(cuMemcpyDtoD, CUdeviceptr, device, CUdeviceptr, device)

#define FILL(name, Element)                                                            \
  CUresult name(CUdeviceptr to, Element value, size_t count) {                         \
    ENTER(CONTEXT);                                                                    \
    return fill(to, value, sizeof value, count, nullptr);                              \
  }                                                                                    \
  CUresult name##Async(CUdeviceptr to, Element value, size_t count, CUstream stream) { \
    ENTER(CONTEXT);                                                                    \
    return fill(to, value, sizeof value, count, stream);                               \
  }
FILL(cuMemsetD8, u8)
FILL(cuMemsetD16, u16)
FILL(cuMemsetD32, u32)
