// Streams and events. Work runs as late as it may: only once something waits for it.
#include "driver.h"

struct CUevent_st {
  CUcontext context;
  Mark mark;
};

namespace {

void run_to(Mark mark) {
  while (mark.stream && mark.stream->done < mark.count) {
    CUstream_st& stream = *mark.stream;
    for (Mark& earlier : stream.pending.front().after) run_to(earlier);
    Action action = std::move(stream.pending.front().action);
    stream.pending.pop_front();
    stream.done++;
    forget_global_reads();
    try {
      if (action && !stream.context->error) action({});
    } catch (const Crash& crash) {
      if (!crash.why.empty()) fault(crash.why);
      stream.context->error = CUresult(crash.code);
    }
  }
}

CUresult wait_for(Mark mark, CUcontext context) {
  log(R"({"wait": 1})");
  run_to(mark);
  return context->error;
}

// Work is never ready when first asked about, and always when asked again.
CUresult poll(Mark mark, CUcontext context) {
  if (mark.stream && mark.stream->done < mark.count && mark.stream->polled < mark.count) {
    mark.stream->polled = mark.count;
    return CUDA_ERROR_NOT_READY;
  }
  run_to(mark);
  return context->error;
}

}  // namespace

CUresult resolve(CUstream& stream) {
  if (stream && stream != CU_STREAM_LEGACY) return valid(stream) ?: stream->context->error;
  if (!current_context()) return misuse("the thread has no context", CUDA_ERROR_INVALID_CONTEXT);
  stream = current_context()->streams[0].get();
  return stream->context->error;
}

// The legacy default stream and the blocking streams of its context wait for each other.
void enqueue(CUstream stream, Action action, std::vector<Mark> after) {
  CUcontext context = stream->context;
  CUstream legacy = context->streams[0].get();
  for (auto& other : context->streams) {
    bool blocking = !((stream->flags | other->flags) & CU_STREAM_NON_BLOCKING);
    if (blocking && (stream == legacy) != (other.get() == legacy) && !other->pending.empty())
      after.push_back(other->end());
  }
  if (CUresult doom = std::exchange(context->doom, CUDA_SUCCESS))
    action = [doom](auto&) { throw Crash{doom}; };
  stream->pending.push_back({std::move(after), std::move(action)});
}

// The newest stream goes first, which is the order least likely to be the intended one.
void finish(CUcontext context) {
  auto& streams = context->streams;
  for (size_t i = streams.size(); i--;) run_to(streams[i]->end());
  streams.erase(std::remove_if(streams.begin() + 1, streams.end(),
                               [](auto& stream) { return stream.use_count() == 1; }),
                streams.end());
}

CUresult wait_for(CUstream stream) {
  if (stream == stream->context->streams[0].get()) enqueue(stream, nullptr);
  return wait_for(stream->end(), stream->context);
}

CUresult cuCtxSynchronize() {
  ENTER(CONTEXT);
  finish(current_context());
  return wait_for({}, current_context());
}

CUresult cuStreamCreate(CUstream* stream, unsigned flags) {
  ENTER(CONTEXT);
  if (flags & ~CU_STREAM_NON_BLOCKING) return misuse("unknown flags");
  *stream = Handles<CUstream_st>::add(
      current_context()->streams.emplace_back(std::make_shared<CUstream_st>()));
  (*stream)->context = current_context();
  (*stream)->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream stream) {
  ENTER(INIT);
  return destroy(stream);
}

CUresult cuStreamSynchronize(CUstream stream) {
  ENTER(INIT);
  TRY(resolve(stream));
  return wait_for(stream);
}

CUresult cuStreamQuery(CUstream stream) {
  ENTER(INIT);
  TRY(resolve(stream));
  return poll(stream->end(), stream->context);
}

CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  ENTER(INIT);
  TRY(resolve(stream) ?: valid(event));
  enqueue(stream, nullptr, {event->mark});
  return CUDA_SUCCESS;
}

CUresult cuLaunchHostFunc(CUstream stream, CUhostFn function, void* data) {
  ENTER(INIT);
  TRY(resolve(stream));
  enqueue(stream, [=](auto&) { function(data); });
  return CUDA_SUCCESS;
}

CUresult cuEventCreate(CUevent* event, unsigned) {
  ENTER(CONTEXT);
  *event = Handles<CUevent_st>::add(std::make_shared<CUevent_st>(CUevent_st{current_context()}));
  return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent event) {
  ENTER(INIT);
  return destroy(event);
}

CUresult cuEventRecord(CUevent event, CUstream stream) {
  ENTER(INIT);
  TRY(resolve(stream) ?: valid(event));
  if (event->context != stream->context)
    return misuse("the event is of another context", CUDA_ERROR_INVALID_HANDLE);
  enqueue(stream, nullptr);
  event->mark = stream->end();
  return CUDA_SUCCESS;
}

CUresult cuEventSynchronize(CUevent event) {
  ENTER(INIT);
  TRY(valid(event));
  return wait_for(event->mark, event->context);
}

CUresult cuEventQuery(CUevent event) {
  ENTER(INIT);
  TRY(valid(event));
  return poll(event->mark, event->context);
}
