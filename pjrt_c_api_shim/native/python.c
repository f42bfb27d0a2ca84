/* The entry points that are written in Python. cffi's own source includes this file. */
#include "pjrt.h"

static kiln_error *python_compile(pjrt_compile_args *);
static kiln_error *python_compile_for_topology(pjrt_topology_compile_args *);
static kiln_error *python_load(pjrt_load_args *);
static kiln_error *python_join_processes(pjrt_join_args *);
static kiln_error *python_deserialize(pjrt_deserialize_args *);
static kiln_error *python_serialize(pjrt_serialize_args *);
static kiln_error *python_optimized_program(pjrt_optimized_program_args *);

/* Importing the module attaches the functions above. It loads the compiler, so it waits until now. */
static kiln_error *import_entry_points(void) {
  if (!Py_IsInitialized()) return kiln_error_new(KILN_FAILED_PRECONDITION, "kiln's compiler needs a running Python.");
  PyGILState_STATE gil = PyGILState_Ensure();
  kiln_error *error = NULL;
  PyObject *module = PyImport_ImportModule("jax_kiln.pjrt_c_api_shim.entry_points");
  if (!module) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = value ? PyObject_Repr(value) : NULL;
    const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    error = kiln_error_new(KILN_INTERNAL, "kiln's compiler failed to load: %s", reason ? reason : "no reason given");
    PyErr_Clear();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
  }
  Py_XDECREF(module);
  PyGILState_Release(gil);
  return error;
}

/* jaxlib may call from a thread that flushes subnormals, which would change constants. */
#define IN_PYTHON(name, function)                 \
  kiln_error *pjrt_##name(void *args) {           \
    uint64_t float_mode = kiln_keep_subnormals(); \
    kiln_error *error = import_entry_points();    \
    if (!error) error = function(args);           \
    kiln_restore_float_mode(float_mode);          \
    return error;                                 \
  }

IN_PYTHON(Client_Compile, python_compile)
IN_PYTHON(Compile, python_compile_for_topology)
IN_PYTHON(Client_Load, python_load)
IN_PYTHON(join_processes, python_join_processes)
IN_PYTHON(Executable_DeserializeAndLoad, python_deserialize)
IN_PYTHON(Executable_Serialize, python_serialize)
IN_PYTHON(Executable_OptimizedProgram, python_optimized_program)
