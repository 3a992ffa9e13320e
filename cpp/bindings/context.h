// One call from Python: the stream that it runs on, the arrays that it borrows, and those that it returns.
#pragma once

#include <array>
#include <bit>
#include <span>
#include <vector>

#include "frameworks.h"
#include "scalars.h"

namespace cascadekv::python {

inline Stream to_stream(std::uintptr_t handle) { return {std::bit_cast<void*>(handle)}; }

/// What the caller asked for by `out`, `out_dtype` and `return_lse`.
struct Wanted {
  Any out = nb::none();
  Any out_dtype = nb::none();
  bool has_lse = false;
};

/// Where an output and its LSE go: the caller's arrays, or new ones.
struct Results {
  Output output;
  nb::object values;
  nb::object lse;  ///< Null without an LSE.
  bool is_new;
};

class Context : public Scalars {
 public:
  /// A call that has no array to follow. It runs on `stream`, or else on the default one.
  explicit Context(const char* call, Any stream = nb::none());
  /// A call that runs where `anchor` is, by default on its framework's current stream. Results are of its
  /// kind.
  Context(const char* call, const char* anchor_name, Any anchor, Any device, Any stream);

  [[nodiscard]] const Tensor& anchor() const { return anchor_; }
  [[nodiscard]] const Producer& producer() const { return producer_; }
  [[nodiscard]] const nb::object& framework() const { return producer_.framework; }
  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] Stream stream() const { return placement_.stream; }
  /// The anchor's framework's allocator if the call runs on that framework's current stream, or else null.
  [[nodiscard]] Allocator* allocator() { return allocator_ ? &*allocator_ : nullptr; }

  Tensor input(const char* name, Any array);
  std::optional<Tensor> optional_input(const char* name, Any array);
  /// `launch` tells the array's framework of the write.
  Tensor output(const char* name, Any array);
  /// The anchor, for a call that writes it.
  const Tensor& written_anchor();
  Scale scale(const char* name, Any value);

  /// New arrays get `shape`. `name` is that of the output in messages.
  Results results(const Wanted& wanted, std::span<const std::int64_t> shape, const char* name);
  /// A new array with the shape and dtype of `like`.
  Results result_like(const char* name, const Tensor& like);
  /// The array or the State to return, once the call has been launched.
  [[nodiscard]] nb::object returned(const Results& results) const;

  /// Throws if a framework is capturing a CUDA graph on the device, which a wait would invalidate.
  void refuse_capture(Device device) const;
  void warn_of(const KernelChoice& kernel) const;

  /// Calls the core without the GIL. If the device is full, it tries again once the frameworks have returned
  /// their cached memory. Errors that cannot know their call, such as a driver's, get its name.
  template <typename Work>
  [[nodiscard]] auto in_core(Work work) const {
    for (bool is_retry = false;; is_retry = true) {
      try {
        const nb::gil_scoped_release released;
        return work();
      } catch (const DeviceMemoryError&) {
        hooks().release_cached_memory();
        if (is_retry) rethrow_named();
      } catch (...) {
        rethrow_named();
      }
    }
  }

  /// Queues device work. Waits for it if an array's owner could reuse the memory meanwhile.
  template <typename Work>
  void launch(Work work) const {
    in_core([&] {
      work();
      if (unordered_device_) synchronize(*unordered_device_, stream());
    });
    for (const auto& [note_writes, array] : written_) {
      if (array) note_writes(nb::make_tuple(array));
    }
  }

 private:
  [[noreturn]] void rethrow_named() const;
  Tensor borrow(const char* name, Any array, const Producer& producer);
  Tensor borrow_own_array(Any array);
  Tensor borrow_through_adapter(const char* name, Any array);
  [[nodiscard]] Tensor view_of(const char* name, const DLTensor& tensor) const;
  void will_write(const Producer& producer, Any array);
  void follow(Device device, Stream producers) const;
  [[nodiscard]] nb::object allocate(std::span<const std::int64_t> shape, DType dtype) const;

  Placement placement_;
  bool is_stream_given_;
  const char* anchor_name_ = "";
  Any anchor_array_;
  Tensor anchor_;
  Producer producer_;  // Of the anchor.
  std::optional<ExchangeAllocator> allocator_;
  std::vector<nb::object> loans_;                      // What keeps the borrowed memory alive.
  std::array<std::pair<nb::object, Any>, 2> written_;  // No call writes more arrays.
  std::optional<Device> unordered_device_;
};

}  // namespace cascadekv::python
