// Devices, with the limits of an H100, and their contexts.
#include "driver.h"

bool initialized = false;

namespace {

thread_local CUcontext context_stack[64];
thread_local int context_depth = 0;

CUresult valid_device(CUdevice device) {
  return device >= 0 && device < setting("devices") ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult valid_context(CUcontext context) {
  for (int device = 0; device < MOST_DEVICES; device++)
    if (context == primary_context(device)) return CUDA_SUCCESS;
  return misuse("that is not a context", CUDA_ERROR_INVALID_CONTEXT);
}

// The programming guide's "maximum amount of shared memory per thread block", in KiB.
int most_shared_memory(int capability) {
  return capability < 75                        ? 96
         : capability == 75                     ? 64
         : capability == 80 || capability == 87 ? 163
         : capability >= 90 && capability < 120 ? 227
                                                : 99;
}

}  // namespace

CUcontext primary_context(int device) {
  static CUcontext contexts[MOST_DEVICES];
  if (!contexts[device]) {
    contexts[device] = new CUctx_st{device};
    contexts[device]->streams.emplace_back(std::make_shared<CUstream_st>())->context =
        contexts[device];
  }
  return contexts[device];
}

CUcontext current_context() { return context_depth ? context_stack[context_depth - 1] : nullptr; }

int device_attribute(CUdevice_attribute attribute) {
  int capability = setting("capability");
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return capability / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return capability % 10;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X:
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Y: return 1024;
    case CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_Z: return 64;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X: return INT32_MAX;
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Y:
    case CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_Z: return 65535;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK: return 48 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return most_shared_memory(capability) << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return (most_shared_memory(capability) + (capability >= 80)) << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_MULTIPROCESSOR: return 65536;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return 32;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return 132;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2048;
    case CU_DEVICE_ATTRIBUTE_L2_CACHE_SIZE: return 50 << 20;
    case CU_DEVICE_ATTRIBUTE_INTEGRATED:
    case CU_DEVICE_ATTRIBUTE_KERNEL_EXEC_TIMEOUT:
    case CU_DEVICE_ATTRIBUTE_COMPUTE_MODE: return 0;
    case CU_DEVICE_ATTRIBUTE_CAN_MAP_HOST_MEMORY:
    case CU_DEVICE_ATTRIBUTE_UNIFIED_ADDRESSING:
    case CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY:
    case CU_DEVICE_ATTRIBUTE_CONCURRENT_MANAGED_ACCESS:
    case CU_DEVICE_ATTRIBUTE_READ_ONLY_HOST_REGISTER_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED: return 1;
    default: return -1;
  }
}

CUresult cuInit(unsigned flags) {
  ENTER(NOTHING);
  if (flags) return misuse("the flags must be 0");
  TRY(CUresult(setting("init")));
  if (!setting("devices")) return CUDA_ERROR_NO_DEVICE;
  initialized = true;
  return CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int* version) {
  *version = CUDA_VERSION;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  ENTER(INIT);
  *count = setting("devices");
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  ENTER(INIT);
  return valid_device(*device = ordinal);
}

CUresult cuDeviceGetName(char* name, int length, CUdevice device) {
  ENTER(INIT);
  snprintf(name, length, "Stand-in H100");
  return valid_device(device);
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  ENTER(INIT);
  memset(uuid, device + 1, sizeof *uuid);
  return valid_device(device);
}

CUresult cuDeviceTotalMem(size_t* bytes, CUdevice device) {
  ENTER(INIT);
  *bytes = setting("memory");
  return valid_device(device);
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  ENTER(INIT);
  *value = device_attribute(attribute);
  return *value < 0 ? misuse(format("the stand-in lacks attribute %d", attribute))
                    : valid_device(device);
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  ENTER(INIT);
  TRY(valid_device(device));
  (*context = primary_context(device))->references++;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  ENTER(INIT);
  if (device < 0 || device >= MOST_DEVICES) return CUDA_ERROR_INVALID_DEVICE;
  CUcontext context = primary_context(device);
  if (!context->references)
    return misuse("the context is not retained", CUDA_ERROR_INVALID_CONTEXT);
  context->references--;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  ENTER(INIT);
  *context = current_context();
  return CUDA_SUCCESS;
}

// This replaces the top of the stack, and NULL pops it.
CUresult cuCtxSetCurrent(CUcontext context) {
  ENTER(INIT);
  if (context) TRY(valid_context(context));
  if (context_depth) context_depth--;
  if (context) context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ENTER(INIT);
  TRY(valid_context(context));
  if (context_depth == std::size(context_stack))
    return misuse("contexts are pushed and never popped");
  context_stack[context_depth++] = context;
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext* context) {
  ENTER(INIT);
  if (!context_depth) return misuse("the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
  context_depth--;
  if (context) *context = context_stack[context_depth];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  ENTER(CONTEXT);
  *device = current_context()->device;
  return CUDA_SUCCESS;
}
