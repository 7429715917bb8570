// What tests steer and observe: settings, injected failures, faults and the log.
#include <pthread.h>

#include <cstdarg>

#include "driver.h"

namespace {

struct Failure {
  s64 calls_left;
  CUresult code;
};

struct Control {
  // A child process gets its settings as CUDA_STANDIN=name=value,name=value.
  Control() {
    const char* text = getenv("CUDA_STANDIN");
    char name[32];
    long value;
    for (int used; text && sscanf(text, "%31[a-z_]=%ld%n", name, &value, &used) == 2;
         text += text[used] ? used + 1 : used)
      settings[name] = value;
    // CUDA does not survive a fork.
    pthread_atfork([] { instance().lock.lock(); }, [] { instance().lock.unlock(); },
                   [] {
                     new (&instance().lock) std::recursive_mutex;
                     instance().forked = initialized;
                   });
  }
  // Never destroyed, since other libraries call the driver while the process exits.
  static Control& instance() {
    static Control& control = *new Control;
    return control;
  }

  std::recursive_mutex lock;
  std::map<std::string, s64, std::less<>> settings{
      {"devices", 2}, {"capability", 90}, {"memory", 8ll << 30}, {"init", 0},
      {"races", 1},   {"blocks", -1},     {"counting", 0}};
  std::map<std::string, Failure> failures;
  std::string log, taken, function;
  bool forked = false;
};

// The errors after which, cuda.h says, the process cannot use CUDA again.
bool sticky(CUresult code) {
  return code == CUDA_ERROR_ILLEGAL_ADDRESS || code == CUDA_ERROR_LAUNCH_TIMEOUT ||
         code == CUDA_ERROR_ASSERT ||
         (code >= CUDA_ERROR_HARDWARE_STACK_ERROR && code <= CUDA_ERROR_LAUNCH_FAILED);
}

CUresult injected_failure(Control& control) {
  auto failure = control.failures.find(control.function);
  if (failure == control.failures.end() || --failure->second.calls_left) return CUDA_SUCCESS;
  CUresult code = failure->second.code;
  control.failures.erase(failure);
  CUcontext context = current_context();
  if (!sticky(code) || !context) return code;
  if (control.function != "cuLaunchKernel" && control.function != "cuGraphLaunch")
    return context->error = code;
  context->doom = code;
  return CUDA_SUCCESS;
}

}  // namespace

Call::Call(const char* function, Needs needs) : lock(Control::instance().lock) {
  Control& control = Control::instance();
  control.function.assign(function, strcspn(function, "_"));
  if (setting("counting")) log(format(R"({"call": "%s"})", control.function.c_str()));
  CUcontext context = current_context();
  if (control.forked || (needs != NOTHING && !initialized)) status = CUDA_ERROR_NOT_INITIALIZED;
  else if (needs == CONTEXT && !context)
    status = misuse("the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
  else if (needs == CONTEXT && !context->references)
    status = misuse("the context was released", CUDA_ERROR_CONTEXT_IS_DESTROYED);
  else if (needs == CONTEXT && context->error) status = context->error;
  else status = injected_failure(control);
}

std::string format(const char* pattern, ...) {
  va_list arguments;
  va_start(arguments, pattern);
  char text[2048];
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

// The file gathers the faults of a test's child processes too.
void fault(const std::string& what) {
  fprintf(stderr, "CUDA stand-in: %s\n", what.c_str());
  const char* path = getenv("CUDA_STANDIN_FAULTS");
  if (FILE* file = path ? fopen(path, "a") : nullptr) {
    fprintf(file, "%s%c", what.c_str(), 0);
    fclose(file);
  }
}

CUresult misuse(const std::string& why, CUresult code) {
  fault(Control::instance().function + ": " + why);
  return code;
}

s64 setting(const char* name) { return Control::instance().settings.find(name)->second; }

void log(const std::string& json) {
  if (setting("counting")) Control::instance().log += json + "\n";
}

#define LOCKED                            \
  Control& control = Control::instance(); \
  std::lock_guard lock(control.lock)

// Changes a setting, and returns what it was.
EXPORT s64 standin_set(const char* name, s64 value) {
  LOCKED;
  return std::exchange(control.settings.at(name), value);
}

// Makes the nth next call of a function fail, or none if that is 0. Returns the calls that an
// earlier order was still waiting for.
EXPORT s64 standin_fail(const char* function, s64 nth, int code) {
  LOCKED;
  s64 left = control.failures[function].calls_left;
  if (nth) control.failures[function] = {nth, CUresult(code)};
  else control.failures.erase(function);
  return left;
}

EXPORT const char* standin_take_log() {
  LOCKED;
  control.taken = std::exchange(control.log, "");
  return control.taken.c_str();
}

// Runs all work that nothing has waited for yet.
EXPORT void standin_finish() {
  LOCKED;
  for (int device = 0; device < MOST_DEVICES; device++) finish(primary_context(device));
}

// Forgets sticky errors, as only a new process would.
EXPORT void standin_revive() {
  LOCKED;
  standin_finish();
  for (int device = 0; device < MOST_DEVICES; device++)
    primary_context(device)->error = primary_context(device)->doom = CUDA_SUCCESS;
}

EXPORT u64 standin_used_bytes(int device) {
  LOCKED;
  return primary_context(device)->used_bytes;
}
