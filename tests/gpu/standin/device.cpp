// Gives the CPU build of torch a CUDA device whose memory is the host's. Only what must be C++ is here: the hooks
// through which torch finds a device, its allocator, and the operators that make tensors and views.
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/DeviceGuard.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <cstring>
#include <utility>

namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

constexpr DeviceIndex kMostCards = 8;

// As in CUDA, a new thread starts on card 0 and on the default stream.
thread_local DeviceIndex current_card = 0;
thread_local c10::StreamId current_stream = 0;

// Through this, autograd runs each backward operator on the card and the stream of its forward operator.
struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return kMostCards; }

  Device getDevice() const override { return {c10::kCUDA, current_card}; }
  void setDevice(Device device) const override { uncheckedSetDevice(device); }
  void uncheckedSetDevice(Device device) const noexcept override {
    if (device.has_index()) current_card = device.index();
  }
  Device exchangeDevice(Device device) const override {
    Device before = getDevice();
    setDevice(device);
    return before;
  }

  Stream getStream(Device device) const noexcept override { return Stream(Stream::UNSAFE, device, current_stream); }
  Stream getDefaultStream(Device device) const override { return Stream(Stream::DEFAULT, device); }
  Stream exchangeStream(Stream stream) const noexcept override {
    return Stream(Stream::UNSAFE, stream.device(), std::exchange(current_stream, stream.id()));
  }

  // Every kernel has ended by the time that its call returns, so there is nothing to wait for.
  void record(void**, const Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(DeviceIndex) const override {}
};

struct CardAllocator final : c10::Allocator {
  c10::DataPtr allocate(size_t bytes) override {
    void* memory = c10::alloc_cpu(bytes);
    if (memory) std::memset(memory, 0xff, bytes);  // a NaN, so that reading what was never written shows
    return {memory, memory, c10::free_cpu, Device(c10::kCUDA, current_card)};
  }
  void copy_data(void* target, const void* source, size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }
} card_allocator;

const c10::DispatchKeySet kOnCard(c10::DispatchKey::CUDA), kOnHost(c10::DispatchKey::CPU);

at::Tensor empty(at::IntArrayRef size, std::optional<at::ScalarType> dtype, std::optional<at::Layout>,
                 std::optional<Device> device, std::optional<bool>, std::optional<at::MemoryFormat> format) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_generic(size, &card_allocator, kOnCard, c10::dtype_or_default(dtype), format);
}

at::Tensor empty_strided(at::IntArrayRef size, at::IntArrayRef stride, std::optional<at::ScalarType> dtype,
                         std::optional<at::Layout>, std::optional<Device> device, std::optional<bool>) {
  c10::OptionalDeviceGuard guard(device);
  return at::detail::empty_strided_generic(size, stride, &card_allocator, kOnCard, c10::dtype_or_default(dtype));
}

void copy_layout(const at::Tensor& target, const at::Tensor& source) {
  target.unsafeGetTensorImpl()->set_sizes_and_strides(source.sizes(), source.strides(), source.storage_offset());
}

// Returns a tensor that has the same memory, and keeps it alive, but says that it is on `device`.
at::Tensor seen_on(const at::Tensor& tensor, Device device) {
  auto* owner = new c10::Storage(tensor.storage());
  auto release = [](void* storage) { delete static_cast<c10::Storage*>(storage); };
  c10::DataPtr memory(owner->mutable_data(), owner, release, device);
  c10::Allocator* allocator = device.is_cuda() ? &card_allocator : c10::GetCPUAllocator();
  c10::Storage storage(c10::Storage::use_byte_size_t(), owner->nbytes(), std::move(memory), allocator, true);
  auto seen = at::detail::make_tensor<c10::TensorImpl>(std::move(storage), device.is_cuda() ? kOnCard : kOnHost,
                                                       tensor.dtype());
  copy_layout(seen, tensor);
  return seen;
}

// Gives `target` the memory and the layout of `source`.
void take_over(const at::Tensor& target, const at::Tensor& source) {
  target.unsafeGetTensorImpl()->set_storage_keep_dtype(source.storage());
  copy_layout(target, source);
}

}  // namespace

namespace at {

struct CUDAHooks final : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return kMostCards; }
  DeviceIndex getCurrentDevice() const override { return current_card; }
  DeviceIndex current_device() const override { return current_card; }
  Allocator* getCUDADeviceAllocator() const override { return &card_allocator; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
};
REGISTER_CUDA_HOOKS(CUDAHooks)

}  // namespace at

C10_REGISTER_GUARD_IMPL(CUDA, Guard);
REGISTER_ALLOCATOR(c10::kCUDA, &card_allocator)

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", empty);
  library.impl("empty_strided", empty_strided);
  library.impl("view", at::native::view);
  library.impl("unfold", at::native::unfold);
  library.impl("as_strided", at::native::as_strided_tensorimpl);
  library.impl("_reshape_alias", at::native::_reshape_alias);
}

TORCH_LIBRARY(standin, library) {
  library.def("seen_on", seen_on);
  library.def("take_over", take_over);
  library.def("current_card", []() -> int64_t { return current_card; });
  library.def("set_card", [](int64_t card) { current_card = card; });
  library.def("current_stream", []() -> int64_t { return current_stream; });
  library.def("set_stream", [](int64_t stream) { current_stream = stream; });
}
