// Intel GPUs, through the SYCL driver.
#pragma once

#include "gpu/runtime/compiling_gpu.h"
#include "gpu/sycl_driver/interface.h"

namespace tilewright::gpu {

/// Opens the SYCL runtime and the driver that was built for it. Throws, saying how to get whichever is missing.
const SyclDriver& sycl_driver();
/// "SYCL (libsycl.so.8.0.0)"
std::string sycl_name();

/// A new in-order queue on SYCL's default device.
void* open_default_sycl_queue();

/// Throws for a card that is not supported.
Properties properties_of(const SyclCard& card);
Properties properties_of_queue(void* queue);
/// Starts no context.
std::vector<SyclCard> sycl_cards();

/// The runtime's own, which needs a queue although its results suit every device.
class SyclCompiler final : public Compiler {
 public:
  explicit SyclCompiler(void* queue, std::vector<std::string> more_flags = {});

  [[nodiscard]] std::string identity() const override { return identity_; }
  [[nodiscard]] std::vector<std::string> flags(const Properties& /*device*/) const override { return flags_; }
  [[nodiscard]] Binary compile(const Unit& unit) const override;

 private:
  void* queue_;
  std::vector<std::string> flags_;
  std::string identity_;
};

class SyclGpu : public CompilingGpu {
 public:
  /// `queue` serves the calls that name no stream. Every stream must share its context and device.
  SyclGpu(void* queue, const Properties& properties, std::vector<std::string> more_flags = {});

  void clear(void* memory, size_t bytes, const Context& context) override;
  void* allocate(size_t bytes, const Context& context) final;
  void release(void* memory, const Context& context) noexcept final;

 protected:
  void queue(const Kernel& kernel, const Launch& launch, void* stream) override;
  void wait(void* stream) const;

 private:
  [[nodiscard]] const Compiler& compiler() const final { return compiler_; }
  void* load(const Kernel& kernel) final;
  void submit(const Kernel& kernel, const Launch& launch, const Context& context) final;
  void run_now(const Kernel& kernel, const Launch& launch) final;
  void* allocate_on_host(size_t bytes) final;
  [[nodiscard]] void* queue_for(void* stream) const { return stream != nullptr ? stream : queue_; }

  const SyclDriver& driver_ = sycl_driver();
  void* queue_;
  SyclCompiler compiler_;
};

}  // namespace tilewright::gpu
