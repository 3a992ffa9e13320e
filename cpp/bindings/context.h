// Turns the Python arguments of one call into the core's, and keeps borrowed arrays alive meanwhile.
#pragma once

#include <bit>
#include <cstdint>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "cascadekv/cascadekv.h"
#include "dlpack.h"

namespace cascadekv::python {

inline Stream to_stream(std::uintptr_t handle) { return {std::bit_cast<void*>(handle)}; }

class Context {
 public:
  /// `orders_inputs`: the stream was not the caller's choice, so each array's framework is ordered before it.
  Context(std::string call, std::uintptr_t stream, bool orders_inputs, nb::handle device);
  /// On the current stream for `device` of the framework of `array`. Empty if only Python can tell that
  /// stream.
  static std::optional<Context> following(const char* call, nb::handle array, Device device);

  [[nodiscard]] const Placement& placement() const { return placement_; }
  [[nodiscard]] Device required_device() const;

  Tensor tensor(const char* name, nb::handle array);
  std::optional<Tensor> optional_tensor(const char* name, nb::handle array);
  CacheScales scales(nb::handle k_scale, nb::handle v_scale);

  [[nodiscard]] std::int64_t integer(const char* name, nb::handle value) const;
  [[nodiscard]] std::optional<std::int64_t> optional_integer(const char* name, nb::handle value) const;
  [[nodiscard]] std::optional<double> optional_real(const char* name, nb::handle value) const;
  [[nodiscard]] DType dtype(const char* name, nb::handle value) const;
  [[nodiscard]] Layout layout(nb::handle value) const;
  [[nodiscard]] LseBase lse_base(nb::handle value) const;
  [[nodiscard]] Share share(nb::handle value) const;

  /// Calls the core without the GIL. Errors that cannot know their call, such as a driver's, get its name.
  template <typename Work>
  [[nodiscard]] auto in_core(Work work) const {
    const nb::gil_scoped_release released;
    try {
      return work();
    } catch (...) {
      rethrow_named();
    }
  }

  /// Queues device work. Waits for it if an array's owner could reuse the memory meanwhile.
  template <typename Work>
  void launch(Work work) const {
    in_core([&] {
      work();
      if (unordered_device_) synchronize(*unordered_device_, placement_.stream);
    });
  }

 private:
  /// The type of the last array, which the others of a call nearly always have too.
  struct Producer {
    nb::handle type{};
    const DLPackExchangeAPI* api = nullptr;
    std::optional<Device> ordered_on{};  ///< Where its current stream already comes before the call's.
  };

  [[noreturn]] void rethrow_named() const;
  [[nodiscard]] std::string complaint(const char* name, nb::handle value, std::string_view expected) const;
  template <typename Exception, typename Option>
  Option choice(const char* name, nb::handle value,
                std::initializer_list<std::pair<std::string_view, Option>> options) const;

  [[nodiscard]] Tensor borrow_own(nb::handle array) const;
  std::optional<Tensor> borrow_directly(const char* name, nb::handle array);
  Tensor borrow_capsule(const char* name, nb::handle array);
  [[nodiscard]] Tensor view_of(const char* name, const DLTensor& tensor) const;

  std::string call_;
  Placement placement_;
  bool orders_inputs_;
  Producer producer_;
  std::vector<nb::object> capsules_;
  std::optional<Device> unordered_device_;
};

}  // namespace cascadekv::python
