// What a call throws. A refused call has written nothing.
#pragma once

#include <stdexcept>

namespace cascadekv {

struct Error : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// A wrong kind of array or dtype.
struct TypeError : Error {
  using Error::Error;
};

/// A wrong shape, table or option, or a stated limit exceeded.
struct ValueError : Error {
  using Error::Error;
};

/// A device allocation failed, or the system refused a thread. Host allocations throw std::bad_alloc.
struct MemoryError : Error {
  using Error::Error;
};

/// A CUDA allocation failed. The call may succeed once a framework has returned the memory that it caches.
struct DeviceMemoryError : MemoryError {
  using MemoryError::MemoryError;
};

/// A missing or failing driver.
struct DeviceError : Error {
  using Error::Error;
};

}  // namespace cascadekv
