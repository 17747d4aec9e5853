#include "bindings/bindings.h"

using namespace asyncdag;

static void translate_errno(const std::exception_ptr& thrown, void*) {
  try {
    std::rethrow_exception(thrown);
  } catch (const std::system_error& error) {
    set_os_error(error);
  }
}

NB_MODULE(_native, module) {
  // Daemon threads rightly hold graphs and programs when the interpreter exits.
  nb::set_leak_warnings(false);
  nb::register_exception_translator(translate_errno);
  bind_codec(module);
  bind_memory(module);
  bind_gateway(module);
  bind_routing(module);
  bind_driver(module);
  bind_actor(module);
}
