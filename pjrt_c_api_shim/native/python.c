/* The entry points that are written in Python. cffi's own source includes this file. */
#include "pjrt.h"

#include <signal.h>
#include <unistd.h>

static kiln_error *python_compile(pjrt_compile_args *);
static kiln_error *python_compile_for_topology(pjrt_topology_compile_args *);
static kiln_error *python_write_profile(pjrt_profile_args *);
static kiln_error *python_analyse(pjrt_executable *);
static kiln_error *python_load(pjrt_load_args *);
static kiln_error *python_join_processes(pjrt_join_args *);
static kiln_error *python_deserialize(pjrt_deserialize_args *);
static kiln_error *python_serialize(pjrt_serialize_args *);
static kiln_error *python_optimized_program(pjrt_optimized_program_args *);

/* PyImport_ImportModule would ask the running frame for `__import__`, which a namedtuple's lacks. */
static PyObject *import(const char *name) { return PyImport_ImportModuleLevel(name, NULL, NULL, NULL, 0); }

static const char ENTRY_POINTS[] = "jax_kiln.pjrt_c_api_shim.entry_points";

static int32_t is_asking;
static bool was_forked_in_python;

/* Python calls this on the main thread, between two of its instructions. */
static int listen_if_default(void *unused) {
  (void)unused;
  STORE(is_asking, 0);
  PyObject *module = import("_signal");
  PyObject *handler = module ? PyObject_CallMethod(module, "getsignal", "i", SIGINT) : NULL;
  PyObject *usual = handler ? PyObject_GetAttrString(module, "default_int_handler") : NULL;
  if (usual && handler == usual) kiln_listen_for_interrupts();
  Py_XDECREF(usual);
  Py_XDECREF(handler);
  Py_XDECREF(module);
  return usual ? 0 : -1;
}

static void ask_about_interrupts(void) {
  if (!__atomic_exchange_n(&is_asking, 1, __ATOMIC_SEQ_CST) && Py_AddPendingCall(listen_if_default, NULL))
    STORE(is_asking, 0);
}

/* For a client that is not a Python program. */
static void start_python(void) {
  if (Py_IsInitialized()) return;
  Py_InitializeEx(0);
  PyEval_SaveThread();
}

/* Importing the module attaches the functions above. It loads the compiler, so it waits until now. */
static kiln_error *import_entry_points(void) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_python);
  if (!Py_IsInitialized()) return kiln_error_new(KILN_FAILED_PRECONDITION, "Python has shut down.");
  if (was_forked_in_python)
    return kiln_error_new(KILN_FAILED_PRECONDITION,
                          "This process was forked while another thread was compiling, so it can run only what was "
                          "compiled before. Start processes with multiprocessing's \"spawn\" method.");
  PyGILState_STATE gil = PyGILState_Ensure();
  if (!kiln_ask_about_interrupts) kiln_ask_about_interrupts = ask_about_interrupts;
  kiln_error *error = NULL;
  int was_collecting = PyGC_Disable(); /* So many new objects would set off a scan of the whole heap. */
  PyObject *module = import(ENTRY_POINTS);
  if (was_collecting) PyGC_Enable();
  if (!module) {
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    PyObject *text = value ? PyObject_Repr(value) : NULL;
    const char *reason = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
    error = kiln_error_new(KILN_INTERNAL, "kiln's compiler failed to load: %s", reason ? reason : "no reason given");
    PyErr_Clear();
    if (PyErr_GivenExceptionMatches(type, PyExc_KeyboardInterrupt)) PyErr_SetInterrupt();
    Py_XDECREF(text);
    Py_XDECREF(type);
    Py_XDECREF(value);
    Py_XDECREF(traceback);
  }
  Py_XDECREF(module);
  PyGILState_Release(gil);
  return error;
}

/* Python calls this on the main thread too. `import` would give the top package. */
static int raise_interruption(void *unused) {
  (void)unused;
  PyObject *module = PyDict_GetItemString(PyImport_GetModuleDict(), ENTRY_POINTS);
  if (!module) return 0;
  PyObject *result = PyObject_CallMethod(module, "raise_interruption", NULL);
  Py_XDECREF(result);
  return result ? 0 : -1;
}

static kiln_error *pass_on_interruption(kiln_error *error) {
  if (error && kiln_error_code(error) == KILN_CANCELLED) Py_AddPendingCall(raise_interruption, NULL);
  return error;
}

static int raise_keyboard_interrupt(void *unused) {
  (void)unused;
  PyErr_SetNone(PyExc_KeyboardInterrupt);
  return -1;
}

void pjrt_raise_deferred_interrupt(void) {
  if (kiln_take_deferred_interrupt()) Py_AddPendingCall(raise_keyboard_interrupt, NULL);
}

static int64_t calls_begun, calls_ended;

/* A forked child has none of the threads that were in Python, and any lock of theirs stays taken. */
static void forget_calls(void) {
  was_forked_in_python |= calls_ended != calls_begun;
  calls_ended = calls_begun;
  is_asking = 0;
}

__attribute__((constructor)) static void notice_forks(void) { pthread_atfork(NULL, NULL, forget_calls); }

void pjrt_wait_for_python_calls(void) {
  for (int64_t begun = LOAD(calls_begun); LOAD(calls_ended) < begun;) usleep(1000);
}

/* jaxlib may call from a thread that flushes subnormals, which would change constants. */
#define IN_PYTHON(name, function)                 \
  kiln_error *name(void *args) {                  \
    uint64_t float_mode = kiln_keep_subnormals(); \
    ADD(calls_begun, 1);                          \
    kiln_error *error = import_entry_points();    \
    if (!error) error = function(args);           \
    kiln_restore_float_mode(float_mode);          \
    error = pass_on_interruption(error);          \
    ADD(calls_ended, 1);                          \
    return error;                                 \
  }

#define ENTRY_IN_PYTHON(name, function, size) \
  static IN_PYTHON(run_##name, function)      \
  kiln_error *pjrt_##name(void *args) { return pjrt_check(#name, args, size) ?: run_##name(args); }

IN_PYTHON(pjrt_write_profile, python_write_profile)
IN_PYTHON(pjrt_analyse, python_analyse)
IN_PYTHON(pjrt_join_processes, python_join_processes)
ENTRY_IN_PYTHON(Client_Compile, python_compile, sizeof(pjrt_compile_args))
ENTRY_IN_PYTHON(Compile, python_compile_for_topology, sizeof(pjrt_topology_compile_args))
ENTRY_IN_PYTHON(Client_Load, python_load, sizeof(pjrt_load_args))
ENTRY_IN_PYTHON(Executable_DeserializeAndLoad, python_deserialize, offsetof(pjrt_deserialize_args, options))
ENTRY_IN_PYTHON(Executable_Serialize, python_serialize, sizeof(pjrt_serialize_args))
ENTRY_IN_PYTHON(Executable_OptimizedProgram, python_optimized_program, sizeof(pjrt_optimized_program_args))
