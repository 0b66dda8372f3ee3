// The CUDA runtime: streams and events.

#include <chrono>
#include <memory>

#include "fault.hpp"
#include "machine.hpp"

using namespace gpusim;
using Clock = std::chrono::steady_clock;

namespace {

/// Of a capture in the global mode. Captured work is not simulated.
enum class Capture : std::uint8_t { none, running, invalidated };

Capture capture = Capture::none;
thread_local cudaStreamCaptureMode capture_mode = cudaStreamCaptureModeGlobal;
/// False for a watchdog, whose queries hold up no work and come whenever its timer does.
thread_local bool has_recorded = false;

}  // namespace

struct CUevent_st {
  int device;
  Mark mark{};
  /// Null if it keeps none.
  std::shared_ptr<Clock::time_point> time{};
};

Stream& gpusim::stream_of(cudaStream_t handle) {
  if (handle == nullptr)
    return *machine().default_streams.at(static_cast<std::size_t>(current_device()));
  if (handle == cudaStreamLegacy || handle == cudaStreamPerThread)
    fault("named default streams are not simulated");  // NOLINT(*-int-to-ptr)
  Stream& stream = *reinterpret_cast<Stream*>(handle);
  if (stream.destroyed) fault("a stream is used after cudaStreamDestroy");
  return stream;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* leastPriority, int* greatestPriority) {
  *leastPriority = 0;
  *greatestPriority = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* pStream, unsigned /*flags*/,
                                         int /*priority*/) {
  const std::lock_guard lock(machine().mutex);
  *pStream = reinterpret_cast<cudaStream_t>(&machine().scheduler.add_stream(use_current_device()));
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* pStream, unsigned flags) {
  return cudaStreamCreateWithPriority(pStream, flags, 0);
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  if (stream == nullptr) return failure(cudaErrorInvalidResourceHandle);
  const std::lock_guard lock(machine().mutex);
  stream_of(stream).destroyed = true;  // Its work still runs.
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  std::unique_lock lock(machine().mutex);
  ++machine().counts.host_syncs;
  machine().scheduler.run_until(stream_of(stream).end(), lock);
  return cudaSuccess;
}

void gpusim_reach(void* stream) {
  std::unique_lock lock(machine().mutex);
  machine().scheduler.run_until(stream_of(static_cast<cudaStream_t>(stream)).end(), lock);
}

cudaError_t cudaStreamQuery(cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  return machine().scheduler.run_towards(stream_of(stream).end()) ? cudaSuccess : cudaErrorNotReady;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t /*stream*/,
                                  cudaStreamCaptureStatus* pCaptureStatus) {
  const std::lock_guard lock(machine().mutex);
  *pCaptureStatus =
      capture == Capture::none ? cudaStreamCaptureStatusNone : cudaStreamCaptureStatusActive;
  return cudaSuccess;
}

#if CUDART_VERSION >= 13000
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream,
                                     cudaStreamCaptureStatus* captureStatus_out,
                                     unsigned long long* /*id_out*/, cudaGraph_t* /*graph_out*/,
                                     const cudaGraphNode_t** /*dependencies_out*/,
                                     const cudaGraphEdgeData** /*edgeData_out*/,
                                     size_t* /*numDependencies_out*/) {
  return cudaStreamIsCapturing(stream, captureStatus_out);
}
#endif

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
  if (flags != 0) fault("cudaStreamWaitEvent: flags are not simulated");
  const std::lock_guard lock(machine().mutex);
  machine().scheduler.push_wait(stream_of(stream), event->mark);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  if (flags != cudaEventDisableTiming && flags != cudaEventDefault)
    fault("cudaEventCreateWithFlags: only cudaEventDisableTiming is simulated");
  *event = new CUevent_st{current_device()};
  if (flags == cudaEventDefault) (*event)->time = std::make_shared<Clock::time_point>();
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const std::lock_guard lock(machine().mutex);
  if (stream_of(stream).device != event->device) return failure(cudaErrorInvalidResourceHandle);
  if (event->time) {
    machine().scheduler.push_action(stream_of(stream),
                                    [time = event->time] { *time = Clock::now(); });
  }
  event->mark = stream_of(stream).end();
  has_recorded = true;
  return cudaSuccess;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
  if (flags != 0) fault("cudaEventRecordWithFlags: flags are not simulated");
  return cudaEventRecord(event, stream);
}

/// By the host's clock, when the simulator got to each.
cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t start, cudaEvent_t end) {
  const std::lock_guard lock(machine().mutex);
  if (!start->time || !end->time || start->mark.stream == nullptr || end->mark.stream == nullptr)
    return failure(cudaErrorInvalidResourceHandle);
  if (!start->mark.reached() || !end->mark.reached()) return cudaErrorNotReady;
  *ms = std::chrono::duration<float, std::milli>(*end->time - *start->time).count();
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  std::unique_lock lock(machine().mutex);
  ++machine().counts.host_syncs;
  machine().scheduler.run_until(event->mark, lock);
  return cudaSuccess;
}

cudaError_t cudaEventQuery(cudaEvent_t event) {
  const std::lock_guard lock(machine().mutex);
  if (capture != Capture::none && capture_mode == cudaStreamCaptureModeGlobal) {
    capture = Capture::invalidated;
    return failure(cudaErrorStreamCaptureUnsupported);
  }
  if (!machine().scheduler.run_towards(event->mark)) return cudaErrorNotReady;
  if (has_recorded) ++machine().counts.host_syncs;
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, cudaStreamCaptureMode mode) {
  if (mode != cudaStreamCaptureModeGlobal) fault("only global captures are simulated");
  const std::lock_guard lock(machine().mutex);
  capture = Capture::running;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* pGraph) {
  const std::lock_guard lock(machine().mutex);
  *pGraph = nullptr;
  return std::exchange(capture, Capture::none) == Capture::running
             ? cudaSuccess
             : failure(cudaErrorStreamCaptureInvalidated);
}

void gpusim_hold(void* stream, const std::atomic<bool>* until) {
  const std::lock_guard lock(machine().mutex);
  machine().scheduler.push(stream_of(static_cast<cudaStream_t>(stream)),
                           [until](std::vector<Stream*>& /*blockers*/) {
                             return *until ? Progress::finished : Progress::none;
                           });
}
