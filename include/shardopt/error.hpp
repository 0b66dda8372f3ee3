#pragma once

#include <stdexcept>

namespace shardopt {

/// The base of shardopt's own exceptions. With no heap or thread to be had, the standard ones pass.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A bad argument, or a call at the wrong time. Nothing has changed, and training can go on.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// The plan exceeds a memory limit, or a buffer could not be allocated. Thrown on all ranks alike,
/// which may then try something smaller.
class MemoryError : public Error {
 public:
  using Error::Error;
};

/// The device is missing, or refused an operation.
class DeviceError : public Error {
 public:
  using Error::Error;
};

/// The ranks made different calls, or one failed, left or stalled. The group stays unusable.
class GroupError : public Error {
 public:
  using Error::Error;
};

/// A file cannot be read or written, is damaged, or asks for what cannot be done. Nothing has
/// changed, and a collective call throws it on all ranks alike.
class FileError : public Error {
 public:
  using Error::Error;
};

/// Skipping steps no longer helps. Thrown on all ranks alike; weights and moments are intact.
class DivergenceError : public Error {
 public:
  using Error::Error;
};

}  // namespace shardopt
