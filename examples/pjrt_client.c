// Compiles and runs a program through the PJRT C API, with no JAX. `kiln info` prints both paths:
//
//   cc pjrt_client.c -ldl -o client
//   PYTHONEXECUTABLE=$(which python) ./client LIBPYTHON PJRT_LIBRARY
//
// A real client would include XLA's pjrt_c_api.h. Here every field is a word, so that it needs none.
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

typedef uintptr_t word;
typedef word function(word *args);

// Places in PJRT_Api's table.
enum { ERROR_MESSAGE = 6, EVENT_AWAIT = 13, CLIENT_CREATE = 15, CLIENT_DEVICES = 20, CLIENT_COMPILE = 25,
       BUFFER_FROM_HOST = 27, EXECUTE = 60, BUFFER_TO_HOST = 75, F32 = 11 };

static function *const *api;

// Fills in the struct_size and extension_start that come first, and returns the fields after them.
#define CALL(place, ...) call(place, (word[]){sizeof((word[]){0, 0, __VA_ARGS__}), 0, __VA_ARGS__})

static word *call(int place, word *args) {
  word error = api[place](args);
  if (error) {
    word message[5] = {sizeof message, 0, error, 0, 0};
    api[ERROR_MESSAGE](message);
    fprintf(stderr, "%.*s\n", (int)message[4], (const char *)message[3]);
    exit(1);
  }
  return args + 2;
}

static const char source[] =
    "func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {"
    "  %y = stablehlo.multiply %x, %x : tensor<4xf32>"
    "  return %y : tensor<4xf32>"
    "}";

int main(int argc, char **argv) {
  // kiln's compiler is Python, which it starts by itself once it is loaded.
  void *plugin = argc == 3 && dlopen(argv[1], RTLD_NOW | RTLD_GLOBAL) ? dlopen(argv[2], RTLD_NOW) : NULL;
  if (!plugin) {
    fprintf(stderr, "%s\n", argc == 3 ? dlerror() : "usage: client LIBPYTHON PJRT_LIBRARY");
    return 1;
  }
  api = ((function *const *(*)(void))dlsym(plugin, "GetPjrtApi"))();

  word client = CALL(CLIENT_CREATE, 0, 0, 0, 0, 0, 0, 0, 0, 0)[6];
  word device = *(word *)CALL(CLIENT_DEVICES, client, 0, 0)[1];
  word program[6] = {sizeof program, 0, (word)source, strlen(source), (word) "mlir", 4};
  word executable = CALL(CLIENT_COMPILE, client, (word)program, 0, 0, 0)[4];

  float numbers[4] = {1, 2, 3, 4};
  int64_t dims[] = {4};
  word input = CALL(BUFFER_FROM_HOST, client, (word)numbers, F32, (word)dims, 1, 0, 0, 0, device, 0, 0, 0, 0)[12];
  word output, *inputs = &input, *outputs = &output;
  CALL(EXECUTE, executable, 0, (word)&inputs, 1, 1, (word)&outputs, 0, 0);
  word copied = CALL(BUFFER_TO_HOST, output, 0, (word)numbers, sizeof numbers, 0)[4];
  CALL(EVENT_AWAIT, copied);
  printf("%g %g %g %g\n", numbers[0], numbers[1], numbers[2], numbers[3]);
}
