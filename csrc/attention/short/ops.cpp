#include "attention/short/window.h"
#include "binding/export.h"

namespace hpc::attention::window {
namespace {

const binding::Export<forward> export_forward("attention_window_forward");
const binding::Export<backward> export_backward("attention_window_backward");

}  // namespace
}  // namespace hpc::attention::window
