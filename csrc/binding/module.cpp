// The extension module hpc_ops._C: every exported launcher, and what the build contains.
#include <vector>

#include "binding/export.h"
#include "core/occupancy.h"

namespace hpc::binding {
namespace {

std::vector<PyMethodDef>& launchers() {
  static std::vector<PyMethodDef> registered;
  return registered;
}

template <class T>
T unless_failed(T value) {
  if (value == static_cast<T>(-1) && PyErr_Occurred()) throw PythonError{};
  return value;
}

const Export<resident_clusters> export_resident_clusters("resident_clusters");

}  // namespace

void register_launcher(const char* name, PyCFunction function) {
  launchers().push_back({name, function, METH_VARARGS, nullptr});
}

void* to_pointer(PyObject* tensor_or_none) {
  if (tensor_or_none == Py_None) return nullptr;
  static PyObject* const method = PyUnicode_InternFromString("data_ptr");
  PyObject* address = PyObject_CallMethodObjArgs(tensor_or_none, method, nullptr);
  if (address == nullptr) throw PythonError{};
  void* pointer = PyLong_AsVoidPtr(address);
  Py_DECREF(address);
  if (pointer == nullptr && PyErr_Occurred()) throw PythonError{};
  return pointer;
}

int64_t to_integer(PyObject* object, int64_t lowest, int64_t highest) {
  const long long value = unless_failed(PyLong_AsLongLong(object));
  if (value < lowest || value > highest) {
    PyErr_Format(PyExc_OverflowError, "hpc_ops: %lld is past a kernel's limit of %lld", value,
                 static_cast<long long>(value < lowest ? lowest : highest));
    throw PythonError{};
  }
  return value;
}

double to_real(PyObject* object) { return unless_failed(PyFloat_AsDouble(object)); }

Py_ssize_t list_size(PyObject* object) { return unless_failed(PyList_Size(object)); }

void expect_tuple(PyObject* object, Py_ssize_t size) {
  if (PyTuple_Check(object) && PyTuple_Size(object) == size) return;
  PyErr_Format(PyExc_TypeError,
               "hpc_ops: a kernel expected a tuple of %zd fields; if the Python sources are newer "
               "than the kernels, rebuild them",
               size);
  throw PythonError{};
}

}  // namespace hpc::binding

PyMODINIT_FUNC PyInit__C() {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "hpc_ops._C", nullptr, -1};
  auto& methods = hpc::binding::launchers();
  methods.push_back({});
  definition.m_methods = methods.data();
  PyObject* module = PyModule_Create(&definition);
  if (module == nullptr) return nullptr;
  if (PyModule_AddStringConstant(module, "architectures", HPC_OPS_ARCHITECTURES) < 0 ||
      PyModule_AddStringConstant(module, "families", HPC_OPS_FAMILIES) < 0 ||
      PyModule_AddIntConstant(module, "cuda_version", CUDART_VERSION) < 0) {
    Py_DECREF(module);
    return nullptr;
  }
  return module;
}
