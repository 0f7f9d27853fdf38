#include "gpu/runtime/driver.h"

#include <array>

#include "gpu/runtime/architecture.h"

namespace tilewright::gpu {

int Driver::device_count() const {
  int count = 0;
  initialise(0);
  count_devices(&count);
  return count;
}

int Driver::version() const {
  int number = 0;
  get_version(&number);
  return number;
}

int Driver::device(int index) const {
  int handle = 0;
  get_device(&handle, index);
  return handle;
}

int Driver::attribute(int index, int which) const {
  int value = 0;
  get_attribute(&value, which, device(index));
  return value;
}

Properties Driver::describe_card(int index, std::string_view architecture, int processors_attribute,
                                 int shared_bytes_attribute) const {
  Properties properties = properties_of(architecture);
  std::array<char, 256> name{};
  get_name(name.data(), name.size() - 1, device(index));
  if (name[0] != '\0') properties.name = name.data();
  properties.processors = attribute(index, processors_attribute);
  properties.shared_bytes = attribute(index, shared_bytes_attribute);
  return properties;
}

}  // namespace tilewright::gpu
