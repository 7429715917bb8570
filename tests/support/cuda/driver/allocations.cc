// Allocates device, managed and pinned memory, and answers questions about pointers.
#include <sys/mman.h>

#include "driver.h"

namespace {

// Addresses that belong to nothing, after each allocation.
constexpr u64 GAP = 64 << 10;

auto& allocations() {
  static auto& by_address = *new std::map<u64, Allocation*>;
  return by_address;
}

u8* map(u64 size, int protection) {
  return static_cast<u8*>(
      mmap(nullptr, size, protection, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
}

u64 charged(Allocation::Kind kind, u64 size) {
  return kind == Allocation::DEVICE ? (size + 511) / 512 * 512 : 0;
}

CUresult check_start(u64 address, Allocation::Kind kind, Allocation::Kind or_kind) {
  Allocation* found = allocation_at(address);
  if (found && found->region.address == address && (found->kind == kind || found->kind == or_kind))
    return CUDA_SUCCESS;
  return misuse(format("%#lx is not the start of such an allocation", address));
}

// Freeing waits for the work of the context, which may be using the memory.
CUresult finish_and_release(u64 address, Allocation::Kind kind, Allocation::Kind or_kind) {
  if (!address) return CUDA_SUCCESS;
  TRY(check_start(address, kind, or_kind));
  CUcontext context = allocation_at(address)->context;
  finish(context);
  release(address);
  return context->error;
}

}  // namespace

Allocation* allocation_at(u64 address) {
  auto after = allocations().upper_bound(address);
  if (after == allocations().begin()) return nullptr;
  Allocation* allocation = (--after)->second;
  return allocation->region.holds(address, 1) ? allocation : nullptr;
}

Region* region_at(u64 address) {
  Allocation* allocation = allocation_at(address);
  return allocation ? &allocation->region : nullptr;
}

// A device's address is mapped with no access, so the host dies if it uses one.
CUresult allocate(Allocation::Kind kind, u64 size, CUdeviceptr* address) {
  CUcontext context = current_context();
  if (!size) return misuse("the size is 0");
  bool hidden = kind == Allocation::DEVICE;
  if (size >> 46 || (hidden && s64(context->used_bytes + charged(kind, size)) > setting("memory")))
    return CUDA_ERROR_OUT_OF_MEMORY;
  u8* bytes = map(size + GAP, PROT_READ | PROT_WRITE);
  if (bytes == MAP_FAILED) return CUDA_ERROR_OUT_OF_MEMORY;
  memset(bytes, GARBAGE, size);
  *address = u64(hidden ? map(size + GAP, PROT_NONE) : bytes);
  allocations()[*address] =
      new Allocation{kind, context, {*address, bytes, size, hidden ? context->device : -1}};
  context->used_bytes += charged(kind, size);
  log(format(R"({"list": "allocations", "bytes": %lu})", size));
  return CUDA_SUCCESS;
}

void release(CUdeviceptr address) {
  Allocation* allocation = allocations().extract(address).mapped();
  Region& region = allocation->region;
  allocation->context->used_bytes -= charged(allocation->kind, region.size);
  if (allocation->kind != Allocation::REGISTERED) munmap(region.bytes, region.size + GAP);
  if (allocation->kind == Allocation::DEVICE)
    munmap(reinterpret_cast<void*>(address), region.size + GAP);
  delete allocation;
}

CUresult cuMemAlloc(CUdeviceptr* address, size_t size) {
  ENTER(CONTEXT);
  return allocate(Allocation::DEVICE, size, address);
}

CUresult cuMemAllocManaged(CUdeviceptr* address, size_t size, unsigned) {
  ENTER(CONTEXT);
  return allocate(Allocation::MANAGED, size, address);
}

CUresult cuMemHostAlloc(void** pointer, size_t size, unsigned) {
  ENTER(CONTEXT);
  return allocate(Allocation::PINNED, size, reinterpret_cast<CUdeviceptr*>(pointer));
}

CUresult cuMemAllocHost(void** pointer, size_t size) {
  ENTER(CONTEXT);
  return allocate(Allocation::PINNED, size, reinterpret_cast<CUdeviceptr*>(pointer));
}

CUresult cuMemHostRegister(void* pointer, size_t size, unsigned) {
  ENTER(CONTEXT);
  u64 address = u64(pointer);
  if (!size) return misuse("the size is 0");
  if (allocation_at(address) ||
      allocations().lower_bound(address) != allocations().lower_bound(address + size))
    return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
  allocations()[address] = new Allocation{
      Allocation::REGISTERED, current_context(), {address, static_cast<u8*>(pointer), size, -1}};
  return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr address) {
  ENTER(CONTEXT);
  return finish_and_release(address, Allocation::DEVICE, Allocation::MANAGED);
}

CUresult cuMemFreeHost(void* pointer) {
  ENTER(CONTEXT);
  return finish_and_release(u64(pointer), Allocation::PINNED, Allocation::PINNED);
}

CUresult cuMemHostUnregister(void* pointer) {
  ENTER(CONTEXT);
  return finish_and_release(u64(pointer), Allocation::REGISTERED, Allocation::REGISTERED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr* address, void* pointer, unsigned) {
  ENTER(CONTEXT);
  Allocation* allocation = allocation_at(*address = u64(pointer));
  return allocation && allocation->kind != Allocation::DEVICE ? CUDA_SUCCESS
                                                              : misuse("the memory is not pinned");
}

CUresult cuMemPrefetchAsync(CUdeviceptr, size_t, CUdevice, CUstream stream) {
  ENTER(CONTEXT);
  return resolve(stream);
}

CUresult cuMemGetInfo(size_t* available, size_t* total) {
  ENTER(CONTEXT);
  *total = setting("memory");
  *available = *total - std::min(*total, current_context()->used_bytes);
  return CUDA_SUCCESS;
}

CUresult cuMemGetAddressRange(CUdeviceptr* start, size_t* size, CUdeviceptr address) {
  ENTER(CONTEXT);
  Region* region = region_at(address);
  if (!region) return CUDA_ERROR_NOT_FOUND;
  if (start) *start = region->address;
  if (size) *size = region->size;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* answer, CUpointer_attribute attribute, CUdeviceptr address) {
  ENTER(INIT);
  Allocation* allocation = allocation_at(address);
  if (!allocation) return CUDA_ERROR_INVALID_VALUE;
  auto give = [&](auto value) { return memcpy(answer, &value, sizeof value), CUDA_SUCCESS; };
  bool pinned =
      allocation->kind == Allocation::PINNED || allocation->kind == Allocation::REGISTERED;
  switch (attribute) {
    case CU_POINTER_ATTRIBUTE_CONTEXT: return give(allocation->context);
    case CU_POINTER_ATTRIBUTE_MEMORY_TYPE:
      return give(pinned ? CU_MEMORYTYPE_HOST : CU_MEMORYTYPE_DEVICE);
    case CU_POINTER_ATTRIBUTE_DEVICE_POINTER: return give(address);
    case CU_POINTER_ATTRIBUTE_IS_MANAGED: return give(u32(allocation->kind == Allocation::MANAGED));
    case CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL: return give(allocation->context->device);
    case CU_POINTER_ATTRIBUTE_RANGE_START_ADDR: return give(allocation->region.address);
    case CU_POINTER_ATTRIBUTE_RANGE_SIZE: return give(allocation->region.size);
    default: return misuse(format("the stand-in lacks attribute %d", attribute));
  }
}

// IREE's driver makes pools when it opens a device. They hold nothing back here.
struct CUmemPoolHandle_st {};

CUresult cuMemPoolCreate(CUmemoryPool* pool, const CUmemPoolProps*) {
  ENTER(INIT);
  *pool = Handles<CUmemPoolHandle_st>::add(std::make_shared<CUmemPoolHandle_st>());
  return CUDA_SUCCESS;
}

CUresult cuMemPoolDestroy(CUmemoryPool pool) {
  ENTER(INIT);
  return destroy(pool);
}

CUresult cuMemPoolSetAttribute(CUmemoryPool pool, CUmemPool_attribute, void*) {
  ENTER(INIT);
  return valid(pool);
}

CUresult cuMemPoolTrimTo(CUmemoryPool pool, size_t) {
  ENTER(INIT);
  return valid(pool);
}
