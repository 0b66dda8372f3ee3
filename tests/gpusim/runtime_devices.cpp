// The CUDA runtime: devices and errors.

#include <map>
#include <string_view>
#include <utility>

#include "fault.hpp"
#include "machine.hpp"
#include "settings.hpp"

namespace gpusim {
namespace {

thread_local cudaError_t last_error = cudaSuccess;
thread_local int chosen_device = 0;

bool exists(int device) { return device >= 0 && device < settings().devices; }

int context_state(int device, unsigned* /*flags*/, int* active) {
  *active = gpusim_has_context(device) ? 1 : 0;
  return 0;
}

cudaError_t availability() {
  if (!settings().driver) return failure(cudaErrorInsufficientDriver);
  return settings().devices == 0 ? failure(cudaErrorNoDevice) : cudaSuccess;
}

}  // namespace

Machine& machine() {
  static Machine& the_machine = *[] {
    auto* made = new Machine();
    for (int device = 0; device < settings().devices; ++device) {
      made->default_streams.push_back(&made->scheduler.add_stream(device));
    }
    return made;
  }();
  return the_machine;
}

int& current_device() { return chosen_device; }

int use_current_device() { return *machine().contexts.insert(chosen_device).first; }

cudaError_t failure(cudaError_t error) { return last_error = error; }

}  // namespace gpusim

using namespace gpusim;

cudaError_t cudaDriverGetVersion(int* driverVersion) {
  *driverVersion = settings().driver ? CUDART_VERSION : 0;
  return cudaSuccess;
}

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }

const char* cudaGetErrorName(cudaError_t error) {
  static const std::map<cudaError_t, const char*> names = {
      {cudaSuccess, "cudaSuccess"},
      {cudaErrorInvalidValue, "cudaErrorInvalidValue"},
      {cudaErrorMemoryAllocation, "cudaErrorMemoryAllocation"},
      {cudaErrorInvalidConfiguration, "cudaErrorInvalidConfiguration"},
      {cudaErrorInsufficientDriver, "cudaErrorInsufficientDriver"},
      {cudaErrorNoDevice, "cudaErrorNoDevice"},
      {cudaErrorInvalidDevice, "cudaErrorInvalidDevice"},
      {cudaErrorPeerAccessUnsupported, "cudaErrorPeerAccessUnsupported"},
      {cudaErrorInvalidResourceHandle, "cudaErrorInvalidResourceHandle"},
      {cudaErrorStreamCaptureUnsupported, "cudaErrorStreamCaptureUnsupported"},
      {cudaErrorPeerAccessAlreadyEnabled, "cudaErrorPeerAccessAlreadyEnabled"}};
  return names.contains(error) ? names.at(error) : "an error that the simulator never returns";
}

const char* cudaGetErrorString(cudaError_t error) { return cudaGetErrorName(error); }

cudaError_t cudaGetDeviceCount(int* count) {
  *count = settings().driver ? settings().devices : 0;
  return availability();
}

cudaError_t cudaGetDevice(int* device) {
  *device = current_device();
  return availability();
}

cudaError_t cudaSetDevice(int device) {
  if (availability() != cudaSuccess) return availability();
  if (!exists(device)) return failure(cudaErrorInvalidDevice);
  current_device() = device;
  const std::lock_guard lock(machine().mutex);
  use_current_device();
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** funcPtr,
                                             unsigned /*cudaVersion*/, unsigned long long /*flags*/,
                                             cudaDriverEntryPointQueryResult* driverStatus) {
  if (driverStatus != nullptr) *driverStatus = cudaDriverEntryPointSuccess;
  // PyTorch asks for dozens that it can do without.
  *funcPtr = std::string_view(symbol) == "cuDevicePrimaryCtxGetState"
                 ? reinterpret_cast<void*>(context_state)
                 : reinterpret_cast<void*>(+[] { return int{cudaErrorNotSupported}; });
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* prop, int device) {
  if (!exists(device)) return failure(cudaErrorInvalidDevice);
  *prop = {};
  fmt::format_to(prop->name, "gpusim (not a GPU)");
  prop->uuid.bytes[0] = static_cast<char>(1 + device);
  prop->totalGlobalMem = static_cast<size_t>(settings().bytes_per_device);
  prop->multiProcessorCount = prop->memoryBusWidth = 1;
  prop->major = settings().architecture / 10;
  prop->minor = settings().architecture % 10;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attr, int /*device*/) {
  if (attr != cudaDevAttrMemoryClockRate)
    fault("device attribute {} is not simulated", static_cast<int>(attr));
  *value = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* canAccessPeer, int device, int peerDevice) {
  if (!exists(device) || !exists(peerDevice)) return failure(cudaErrorInvalidDevice);
  *canAccessPeer = settings().peer_access && device != peerDevice ? 1 : 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peerDevice, unsigned flags) {
  if (flags != 0) return failure(cudaErrorInvalidValue);
  if (!exists(peerDevice) || peerDevice == current_device()) return failure(cudaErrorInvalidDevice);
  if (!settings().peer_access) return failure(cudaErrorPeerAccessUnsupported);
  const std::lock_guard lock(machine().mutex);
  const bool is_new = machine().memory.enable_peer_access(current_device(), peerDevice);
  return is_new ? cudaSuccess : failure(cudaErrorPeerAccessAlreadyEnabled);
}

cudaError_t cudaDeviceSynchronize() {
  std::unique_lock lock(machine().mutex);
  ++machine().counts.host_syncs;
  for (const Mark end : machine().scheduler.ends(current_device()))
    machine().scheduler.run_until(end, lock);
  return cudaSuccess;
}

bool gpusim_has_context(int device) {
  const std::lock_guard lock(machine().mutex);
  return machine().contexts.contains(device);
}

void gpusim_cut_network(int device, bool is_cut) {
  const std::lock_guard lock(machine().mutex);
  is_cut ? void(machine().cut_from_network.insert(device))
         : void(machine().cut_from_network.erase(device));
}

void gpusim_take_counts(Counts* counts) {
  const std::lock_guard lock(machine().mutex);
  *counts = std::exchange(machine().counts, {});
  counts->kernel_bytes = machine().memory.take_kernel_bytes();
}
