// Modules, their functions, and launches.
#include "driver.h"

struct CUfunc_st {
  std::shared_ptr<CUmod_st> module;
  Function* function;
  int most_dynamic_shared = -1;  // until it is set, what is left of 48 KiB
};

struct CUmod_st : std::enable_shared_from_this<CUmod_st> {
  CUmod_st(Text ptx) : code(ptx) {}
  Module code;
  CUcontext context = current_context();
  std::map<Text, CUfunction> functions;
};

namespace {

constexpr int NEWEST_PTX = 88;

CUresult decoded(CUfunction function, Resources& needs) {
  TRY(valid(function));
  try {
    needs = resources(function->module->code, *function->function);
    return CUDA_SUCCESS;
  } catch (const BadPtx& bad) {
    return misuse(bad.why + ", in " + std::string(function->function->name),
                  CUDA_ERROR_INVALID_PTX);
  }
}

CUresult place_variables(Module& code) {
  for (auto& [name, variable] : code.variables) {
    if (variable.space == "shared" || !variable.size) continue;
    CUdeviceptr address;
    TRY(allocate(Allocation::DEVICE, variable.size, &address));
    variable.address = address;
    variable.initial.resize(variable.size);
    memcpy(region_at(address)->bytes, variable.initial.data(), variable.size);
  }
  return CUDA_SUCCESS;
}

CUresult load_module(CUmodule* module, const void* image, std::string& errors) {
  std::shared_ptr<CUmod_st> loaded;
  try {
    loaded = std::make_shared<CUmod_st>(static_cast<const char*>(image));
  } catch (const BadPtx& bad) {
    return misuse(errors = bad.why, CUDA_ERROR_INVALID_PTX);
  }
  if (loaded->code.version > NEWEST_PTX) return CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
  if (loaded->code.target > setting("capability")) {
    errors = "SM version specified by .target is higher than default SM version assumed";
    return CUDA_ERROR_INVALID_PTX;
  }
  TRY(place_variables(loaded->code));
  *module = Handles<CUmod_st>::add(loaded);
  return CUDA_SUCCESS;
}

u64 product(Dim size) { return u64(size[0]) * size[1] * size[2]; }

CUresult check_launch(const Launch& launch, CUfunction function, Resources needs) {
  const Function& entry = *launch.function;
  auto refuse = [&](const char* why) {
    return misuse(
        format("%s: %s has the grid (%u, %u, %u), the block (%u, %u, %u) and %u + %u bytes of "
               "shared memory",
               why, std::string(entry.name).c_str(), launch.grid[0], launch.grid[1], launch.grid[2],
               launch.block[0], launch.block[1], launch.block[2], needs.shared_bytes,
               launch.dynamic_shared_bytes));
  };
  for (int axis = 0; axis < 3; axis++) {
    auto most = [&](int first) { return u32(device_attribute(CUdevice_attribute(first + axis))); };
    if (!launch.grid[axis] || launch.grid[axis] > most(CU_DEVICE_ATTRIBUTE_MAX_GRID_DIM_X))
      return refuse("no such grid");
    if (!launch.block[axis] || launch.block[axis] > most(CU_DEVICE_ATTRIBUTE_MAX_BLOCK_DIM_X))
      return refuse("no such block");
  }
  if (product(launch.block) > u64(device_attribute(CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK)))
    return refuse("no such block");
  if (entry.most_threads[0] && product(launch.block) > product(entry.most_threads))
    return refuse("the block exceeds .maxntid");
  if (entry.required_threads[0] && launch.block != entry.required_threads)
    return refuse("the block is not .reqntid");
  s64 allowed = function->most_dynamic_shared;
  if (allowed < 0)
    allowed =
        device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK) - s64(needs.shared_bytes);
  if (launch.dynamic_shared_bytes > allowed)
    return refuse("more shared memory than the function is allowed");
  if (needs.local_bytes > 512 << 10) return refuse("more than 512 KiB of local memory");
  return CUDA_SUCCESS;
}

void run_launch(const Launch& launch, Resources needs, const std::vector<Interval>& concurrent) {
  bool counting = setting("counting");
  Counts counts =
      execute(launch, {bool(setting("races")), counting, u64(setting("blocks")), concurrent});
  if (!counting) return;
  std::string json =
      format(R"({"name": "%s", "grid": [%u, %u, %u], "block": [%u, %u, %u], "shared_bytes": %u)",
             std::string(launch.function->name).c_str(), launch.grid[0], launch.grid[1],
             launch.grid[2], launch.block[0], launch.block[1], launch.block[2],
             needs.shared_bytes + launch.dynamic_shared_bytes);
#define X(name) json += format(R"(, "%s": %lu)", #name, counts.name);
  EACH_COUNT(X)
#undef X
  log(json + "}");
}

}  // namespace

CUresult launch_action(const CUDA_KERNEL_NODE_PARAMS_v1& given, Action& action) {
  Resources needs;
  TRY(decoded(given.func, needs));
  Function& entry = *given.func->function;
  auto module = given.func->module;
  Launch launch{&entry,
                {given.gridDimX, given.gridDimY, given.gridDimZ},
                {given.blockDimX, given.blockDimY, given.blockDimZ},
                given.sharedMemBytes,
                std::vector<u8>(entry.parameter_bytes),
                module->context->device};
  TRY(check_launch(launch, given.func, needs));
  if (given.extra || (!given.kernelParams && entry.parameter_bytes))
    return misuse("the stand-in takes only kernelParams");
  for (size_t i = 0; i < entry.parameters.size(); i++) {
    const Parameter& parameter = entry.parameters[i];
    memcpy(&launch.parameters[parameter.offset], given.kernelParams[i], parameter.size);
    // The driver does not check this, and the compiler may have relied on it.
    if (parameter.pointee_alignment &&
        *static_cast<u64*>(given.kernelParams[i]) % parameter.pointee_alignment)
      fault(format("%s is not aligned to the %u bytes that it promises",
                   std::string(parameter.name).c_str(), parameter.pointee_alignment));
  }
  action = [launch, needs, module](auto& concurrent) {
    if (!Handles<CUmod_st>::all().count(module.get()))
      throw Crash{ILLEGAL_INSTRUCTION, "a kernel's module was unloaded"};
    run_launch(launch, needs, concurrent);
  };
  return CUDA_SUCCESS;
}

CUcontext context_of(CUfunction function) { return function->module->context; }

CUresult cuModuleLoadData(CUmodule* module, const void* image) {
  ENTER(CONTEXT);
  std::string errors;
  return load_module(module, image, errors);
}

CUresult cuModuleLoadDataEx(CUmodule* module, const void* image, unsigned count,
                            CUjit_option* options, void** values) {
  ENTER(CONTEXT);
  std::string errors;
  CUresult status = load_module(module, image, errors);
  auto value = [&](CUjit_option option) {
    size_t index = std::find(options, options + count, option) - options;
    return index < count ? values[index] : nullptr;
  };
  if (char* buffer = static_cast<char*>(value(CU_JIT_ERROR_LOG_BUFFER)))
    snprintf(buffer, u32(u64(value(CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES))), "%s", errors.c_str());
  return status;
}

CUresult cuModuleUnload(CUmodule module) {
  ENTER(INIT);
  TRY(valid(module));
  finish(module->context);
  for (auto [name, function] : module->functions) destroy(function);
  for (auto& [name, variable] : module->code.variables)
    if (variable.address) release(variable.address);
  return destroy(module);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  ENTER(CONTEXT);
  TRY(valid(module));
  auto found = module->code.functions.find(name);
  if (found == module->code.functions.end() || !found->second.entry) return CUDA_ERROR_NOT_FOUND;
  CUfunction& known = module->functions[found->first];
  if (!known)
    known = Handles<CUfunc_st>::add(
        std::make_shared<CUfunc_st>(CUfunc_st{module->shared_from_this(), &found->second}));
  *function = known;
  return CUDA_SUCCESS;
}

CUresult cuFuncSetAttribute(CUfunction function, CUfunction_attribute attribute, int value) {
  ENTER(INIT);
  TRY(valid(function));
  if (attribute == CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT) return CUDA_SUCCESS;
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES || value < 0)
    return misuse("that cannot be set");
  // Static shared memory is at most 48 KiB, so a small request needs no decoding.
  Resources needs{};
  int most = device_attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  if (value > most - (48 << 10)) TRY(decoded(function, needs));
  if (value + s64(needs.shared_bytes) > most) return CUDA_ERROR_INVALID_VALUE;
  function->most_dynamic_shared = value;
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                        CUstream stream, void** parameters, void** extra) {
  ENTER(CONTEXT);
  Action action;
  TRY(resolve(stream));
  TRY(launch_action({function, grid_x, grid_y, grid_z, block_x, block_y, block_z, shared_bytes,
                     parameters, extra},
                    action));
  if (context_of(function) != stream->context)
    return misuse("the function is of another context than the stream", CUDA_ERROR_INVALID_HANDLE);
  enqueue(stream, action);
  return CUDA_SUCCESS;
}
