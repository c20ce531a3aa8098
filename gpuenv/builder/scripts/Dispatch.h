// Stands in for torch's ATen/Dispatch.h. Older packages give its macros `tensor.type()`, which torch refuses
// from 2.6 on. Where torch still has its own overload, that one is preferred to a template.
#pragma once
#pragma GCC system_header
#include_next <ATen/Dispatch.h>

namespace detail {
template <class Properties>
auto scalar_type(const Properties& properties) -> decltype(properties.scalarType()) {
  return properties.scalarType();
}
}
