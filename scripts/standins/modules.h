// Modules of PTX and launches of their kernels. ptx/ translates a module into a library, which is kept by its digest.
#include <errno.h>
#include <spawn.h>
#include <sys/wait.h>

#include "machine/machine.h"

enum { INVALID_PTX = 218, NOT_FOUND = 500 };
enum { PATH_SIZE = 4096, USUAL_SHARED_BYTES = 48 << 10, MOST_SHARED_BYTES = 227 << 10 };

typedef struct { const Kernel *kernel; const char *source; unsigned most_dynamic_bytes; } Function;
typedef struct { char source[PATH_SIZE]; Function functions[]; } Module;  // until one without a kernel
typedef struct Tally { struct Tally *next; Counts counts; } Tally;

volatile long standin_counting;  // While this is set, each launch leaves its counts for standin_take_counts.
static Tally *tallies, **end_of_tallies = &tallies;

int standin_take_counts(Counts *counts) {
  Tally *tally = NULL;
  LOCKED if ((tally = tallies) && !(tallies = tally->next)) end_of_tallies = &tallies;
  if (!tally) return 0;
  *counts = tally->counts;
  free(tally);
  return 1;
}

// FNV-1a.
static uint64_t digest(const char *text) {
  uint64_t hash = 0xCBF29CE484222325;
  while (*text) hash = (hash ^ (uint8_t)*text++) * 0x100000001B3;
  return hash;
}

static void save(const char *path, const char *text) {
  char unfinished[PATH_SIZE + 32];
  snprintf(unfinished, sizeof unfinished, "%s.%d.tmp", path, gettid());
  FILE *file = fopen(unfinished, "w");
  if (!file) return;
  fputs(text, file);
  if (!fclose(file)) rename(unfinished, path);
}

// What the translator prints is why it made no library.
static void translate(char *source, char *library, char *why, size_t size) {
  char *main = "import sys; sys.path.append(sys.argv.pop(1)); import standins.ptx.translating as it; it.main()";
  char *command[] = {PYTHON, "-I", "-S", "-c", main, SCRIPTS, source, library, NULL};
  FILE *output = tmpfile();
  if (!output) return;
  posix_spawn_file_actions_t actions;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, fileno(output), STDOUT_FILENO);
  pid_t child;
  if (!posix_spawn(&child, PYTHON, &actions, NULL, command, environ)) TEMP_FAILURE_RETRY(waitpid(child, NULL, 0));
  posix_spawn_file_actions_destroy(&actions);
  rewind(output);
  if (fgets(why, size, output)) why[strcspn(why, "\n")] = 0;
  fclose(output);
}

static int load_module(Module **loaded, const char *text) {
  char source[PATH_SIZE], library[PATH_SIZE], why[PATH_SIZE] = "the module could not be translated";
  snprintf(source, sizeof source, "%s/%016lx.ptx", CACHE, digest(text));
  snprintf(library, sizeof library, "%s/%016lx.so", CACHE, digest(text));
  if (access(library, R_OK)) {
    save(source, text);
    translate(source, library, why, sizeof why);
  }
  // It stays open, since counts point to its names.
  void *handle = dlopen(library, RTLD_NOW);
  REQUIRE(handle, INVALID_PTX, why);
  const Kernel *kernels = dlsym(handle, "kernels");
  int count = 0;
  while (kernels[count].name) count++;
  Module *module = *loaded = calloc(1, sizeof(Module) + (count + 1) * sizeof(Function));
  strcpy(module->source, source);
  for (int at = 0; at < count; at++)
    module->functions[at] = (Function){kernels + at, module->source, USUAL_SHARED_BYTES - kernels[at].shared_bytes};
  return OK;
}

// It waits for the device, as the kernels may still be running.
static int unload_module(Module *module) {
  LOCKED AWAIT(idle());
  free(module);
  return OK;
}

static int find_function(Function **found, Module *module, const char *name) {
  for (*found = module->functions; (*found)->kernel; ++*found)
    if (!strcmp((*found)->kernel->name, name)) return OK;
  return broken(NOT_FOUND, name, "the module has no such kernel");
}

static int allow_dynamic_bytes(Function *function, unsigned bytes) {
  REQUIRE(function->kernel->shared_bytes + bytes <= MOST_SHARED_BYTES, INVALID_VALUE, "no block has so much shared memory");
  function->most_dynamic_bytes = bytes;
  return OK;
}

// A kernel may touch an allocation only from an address that it was given to the end. With the lock held.
static int run_kernel(const void *data) {
  Launch launch = {.request = *(const Request *)data};
  const Kernel *kernel = launch.request.kernel;
  launch.counts.kernel = kernel->name;
  Block *used[MOST_PARAMETERS];
  int count = 0;
  for (int at = 0; kernel->parameter_sizes[at]; at++) {
    uintptr_t address = launch.request.parameters[at];
    Block *block = kernel->parameter_sizes[at] == sizeof address ? find_block(address, 1) : NULL;
    if (!block) continue;
    block->kernels++;
    launch.ranges[count] = (Range){address, block->address + block->size - address, (char *)(address & ~ON_DEVICE)};
    used[count++] = block;
  }
  launch.ranges[count] = (Range){MODULE_WINDOW, kernel->module_bytes, kernel->module_data};
  launch.range_count = count + 1;

  pthread_mutex_unlock(&lock);
  int failed = standin_execute(&launch);
  pthread_mutex_lock(&lock);

  while (count) used[--count]->kernels--;
  if (standin_counting) {
    Tally *tally = *end_of_tallies = malloc(sizeof *tally);
    *tally = (Tally){NULL, launch.counts};
    end_of_tallies = &tally->next;
  }
  return failed ? broken(ILLEGAL_ADDRESS, kernel->name, launch.problem) : OK;
}

// The arguments are read now.
static int kernel_work(Work *work, Function *function, Triple grid, Triple threads, unsigned dynamic_bytes, void **arguments) {
  const Kernel *kernel = function->kernel;
  unsigned count = threads.x * threads.y * threads.z;
  TRY(check_launch(grid.x, grid.y, grid.z, count));
  REQUIRE(!kernel->most_threads || count <= kernel->most_threads, INVALID_VALUE, "the kernel was made for fewer threads");
  REQUIRE(dynamic_bytes <= function->most_dynamic_bytes, INVALID_VALUE, "the kernel is not allowed so much shared memory");
  Request request = {kernel, function->source, grid, threads, dynamic_bytes};
  for (int at = 0; kernel->parameter_sizes[at]; at++) memcpy(request.parameters + at, arguments[at], kernel->parameter_sizes[at]);
  *work = (Work){.kind = KERNEL, .run = run_kernel, .size = sizeof request, .data = duplicate(&request, sizeof request)};
  return OK;
}
