// Exposes launchers to Python. A launcher is `void f(const Context&, const Params&)` (or returns
// an int), where Params is a plain struct; Python passes its fields as a tuple, in order, and
// a list for a std::vector.
//
// Calls bypass torch's dispatcher and C++ API: they cost less than an aten call, and one build
// serves every version of torch.
#pragma once

#include <Python.h>

#include <cstdint>
#include <exception>
#include <limits>
#include <type_traits>
#include <utility>
#include <vector>

#include "core/context.h"

namespace hpc::binding {

// Thrown once Python's error indicator has been set.
struct PythonError {};

void register_launcher(const char* name, PyCFunction function);
void* to_pointer(PyObject* tensor_or_none);
int64_t to_integer(PyObject* object, int64_t lowest, int64_t highest);
double to_real(PyObject* object);
void expect_tuple(PyObject* object, Py_ssize_t size);
Py_ssize_t list_size(PyObject* object);

template <class T>
constexpr bool kIsVector = false;
template <class Item>
constexpr bool kIsVector<std::vector<Item>> = true;

// Converts to the type of whichever field it initialises.
struct Field {
  PyObject* object;
  template <class T>
  operator T() const;
};

template <class Struct, class... Fields>
constexpr size_t count_fields() {
  if constexpr (requires { Struct{Fields{}..., Field{}}; }) {
    return count_fields<Struct, Fields..., Field>();
  } else {
    return sizeof...(Fields);
  }
}

template <class T>
Field::operator T() const {
  if constexpr (std::is_pointer_v<T>) {
    return static_cast<T>(to_pointer(object));
  } else if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(to_real(object));
  } else if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(this->operator int());
  } else if constexpr (std::is_integral_v<T>) {
    static_assert(sizeof(T) < 8 || std::is_signed_v<T>, "pass 64-bit integers as int64_t");
    using Limits = std::numeric_limits<T>;
    return static_cast<T>(to_integer(object, Limits::lowest(), Limits::max()));
  } else if constexpr (kIsVector<T>) {
    T items(list_size(object));
    for (size_t i = 0; i < items.size(); ++i) {
      items[i] = Field{PyList_GetItem(object, i)}.operator typename T::value_type();
    }
    return items;
  } else {
    expect_tuple(object, count_fields<T>());
    return [&]<size_t... kIndex>(std::index_sequence<kIndex...>) {
      return T{Field{PyTuple_GetItem(object, kIndex)}...};
    }(std::make_index_sequence<count_fields<T>()>());
  }
}

// A launch blocks while the stream's queue is full; other Python threads should not.
class WithoutGil {
 public:
  WithoutGil() : state_(PyEval_SaveThread()) {}
  ~WithoutGil() { PyEval_RestoreThread(state_); }

 private:
  PyThreadState* state_;
};

template <class Result, class Params>
int run(Result (*launcher)(const Context&, const Params&), PyObject* arguments) {
  struct Call {
    int device;
    int64_t stream;
    Params params;
  };
  const Call call = Field{arguments}.operator Call();
  const Context context{call.device, reinterpret_cast<cudaStream_t>(call.stream)};
  const WithoutGil unlocked;
  const DeviceGuard guard(call.device);
  if constexpr (std::is_void_v<Result>) {
    launcher(context, call.params);
    return 0;
  } else {
    return launcher(context, call.params);
  }
}

// `const Export<norm_forward> name("norm_forward");` at namespace scope adds the launcher.
template <auto kLauncher>
class Export {
 public:
  explicit Export(const char* name) {
    name_ = name;
    register_launcher(name, call);
  }

 private:
  static PyObject* call(PyObject*, PyObject* arguments) {
    try {
      return PyLong_FromLong(run(kLauncher, arguments));
    } catch (const PythonError&) {
      return nullptr;
    } catch (const std::exception& error) {
      return PyErr_Format(PyExc_RuntimeError, "hpc_ops kernel %s: %s", name_, error.what());
    }
  }

  static inline const char* name_ = nullptr;
};

}  // namespace hpc::binding
