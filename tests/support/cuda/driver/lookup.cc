// Looks up entry points by version, and errors by code.
#include <dlfcn.h>

#include "driver.h"

#undef cuGetProcAddress

namespace {

// The versions from which these names mean their `_v2`, from cudaTypedefs.h. Every other name
// that has a `_v2` has meant it since before cuGetProcAddress existed.
constexpr std::pair<Text, int> SECOND_FORMS[] = {{"cuGetProcAddress", 12000},
                                                 {"cuGraphAddKernelNode", 12000},
                                                 {"cuGraphExecKernelNodeSetParams", 12000},
                                                 {"cuGraphExecUpdate", 12000}};
// The functions that are newer than cuGetProcAddress.
constexpr std::pair<Text, int> FIRST_FORMS[] = {{"cuGraphInstantiateWithFlags", 11040}};
// IREE's driver looks these up, but does not call them for a brick.
constexpr Text UNUSED[] = {"cuCtxCreate",        "cuCtxDestroy",
                           "cuEventElapsedTime", "cuGraphAddEventRecordNode",
                           "cuGraphGetNodes",    "cuMemAllocFromPoolAsync",
                           "cuMemFreeAsync",     "cuMemPoolGetAttribute",
                           "cuMemPoolSetAccess", "cuModuleGetGlobal"};

CUresult not_modelled() {
  fault("a call of a function that the stand-in lacks: see UNUSED in lookup.cc");
  return CUDA_ERROR_NOT_SUPPORTED;
}

void* entry_point(const std::string& name, int version) {
  static void* self = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  for (auto [known, since] : FIRST_FORMS)
    if (name == known && version < since) return nullptr;
  for (auto [known, since] : SECOND_FORMS)
    if (name == known && version < since) return dlsym(self, name.c_str());
  if (std::count(std::begin(UNUSED), std::end(UNUSED), name))
    return reinterpret_cast<void*>(not_modelled);
  return dlsym(self, (name + "_v2").c_str()) ?: dlsym(self, name.c_str());
}

#define ERROR(name, text) {CUDA_ERROR_##name, "CUDA_ERROR_" #name, text}
constexpr struct {
  CUresult code;
  const char *name, *text;
} ERRORS[] = {
    {CUDA_SUCCESS, "CUDA_SUCCESS", "no error"},
    ERROR(INVALID_VALUE, "invalid argument"),
    ERROR(OUT_OF_MEMORY, "out of memory"),
    ERROR(NOT_INITIALIZED, "initialization error"),
    ERROR(DEINITIALIZED, "driver shutting down"),
    ERROR(STUB_LIBRARY, "CUDA driver is a stub library"),
    ERROR(DEVICE_UNAVAILABLE, "CUDA-capable device(s) is/are busy or unavailable"),
    ERROR(NO_DEVICE, "no CUDA-capable device is detected"),
    ERROR(INVALID_DEVICE, "invalid device ordinal"),
    ERROR(INVALID_IMAGE, "device kernel image is invalid"),
    ERROR(INVALID_CONTEXT, "invalid device context"),
    ERROR(NO_BINARY_FOR_GPU, "no kernel image is available for execution on the device"),
    ERROR(ECC_UNCORRECTABLE, "uncorrectable ECC error encountered"),
    ERROR(INVALID_PTX, "a PTX JIT compilation failed"),
    ERROR(JIT_COMPILER_NOT_FOUND, "PTX JIT compiler library not found"),
    ERROR(UNSUPPORTED_PTX_VERSION, "the provided PTX was compiled with an unsupported toolchain"),
    ERROR(OPERATING_SYSTEM, "OS call failed or operation not supported on this OS"),
    ERROR(INVALID_HANDLE, "invalid resource handle"),
    ERROR(NOT_FOUND, "named symbol not found"),
    ERROR(NOT_READY, "device not ready"),
    ERROR(ILLEGAL_ADDRESS, "an illegal memory access was encountered"),
    ERROR(LAUNCH_OUT_OF_RESOURCES, "too many resources requested for launch"),
    ERROR(LAUNCH_TIMEOUT, "the launch timed out and was terminated"),
    ERROR(CONTEXT_IS_DESTROYED, "context is destroyed"),
    ERROR(ASSERT, "device-side assert triggered"),
    ERROR(HOST_MEMORY_ALREADY_REGISTERED,
          "part or all of the requested memory range is already mapped"),
    ERROR(ILLEGAL_INSTRUCTION, "an illegal instruction was encountered"),
    ERROR(MISALIGNED_ADDRESS, "misaligned address"),
    ERROR(LAUNCH_FAILED, "unspecified launch failure"),
    ERROR(NOT_PERMITTED, "operation not permitted"),
    ERROR(NOT_SUPPORTED, "operation not supported"),
    ERROR(SYSTEM_NOT_READY, "system not yet initialized"),
    ERROR(SYSTEM_DRIVER_MISMATCH,
          "system has unsupported display driver / cuda driver combination"),
    ERROR(COMPAT_NOT_SUPPORTED_ON_DEVICE,
          "forward compatibility was attempted on non supported HW"),
    ERROR(GRAPH_EXEC_UPDATE_FAILURE, "the graph update was not performed"),
    ERROR(UNKNOWN, "unknown error"),
};

CUresult describe(CUresult code, bool by_name, const char** words) {
  *words = nullptr;
  for (auto& error : ERRORS)
    if (error.code == code) *words = by_name ? error.name : error.text;
  return *words ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

}  // namespace

EXPORT CUresult cuGetProcAddress(const char* name, void** function, int version, cuuint64_t) {
  if (version > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  return (*function = entry_point(name, version)) ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

// This form succeeds even if there is no such function.
CUresult cuGetProcAddress_v2(const char* name, void** function, int version, cuuint64_t,
                             CUdriverProcAddressQueryResult* result) {
  if (version > CUDA_VERSION) return CUDA_ERROR_INVALID_VALUE;
  *function = entry_point(name, version);
  if (result)
    *result = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
  return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult code, const char** name) { return describe(code, true, name); }
CUresult cuGetErrorString(CUresult code, const char** text) { return describe(code, false, text); }
