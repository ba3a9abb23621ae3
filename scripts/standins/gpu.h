// What the stand-ins for libcuda and libamdhip64 have in common: two GPUs whose memory is on the host, and whose
// streams are threads. A broken rule is printed, and added to the file that STANDIN_RULES names.
#include <pthread.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "machine/poison.h"

// Both vendors use these numbers.
enum { OK, INVALID_VALUE, OUT_OF_MEMORY, INVALID_CONTEXT = 201, NOT_READY = 600, ILLEGAL_ADDRESS = 700,
       NOT_PERMITTED = 800, NOT_SUPPORTED };
enum { DEVICES = 2, KERNEL_MICROSECONDS = 300, WRITE_COMBINED = 4 };
enum { MOST_POISONED = 512 << 20 };  // bytes of one allocation, so that a huge one takes little of the host's memory
// Set in the addresses of device memory, so that the host crashes if it touches one.
#define ON_DEVICE ((uintptr_t)1 << 60)

// For the tests, which read and set them through ctypes.
volatile long standin_device_bytes, standin_write_combined_bytes, standin_launches;
volatile long standin_capacity = 16L << 30;
volatile long standin_paused;  // Kernels do not end while this is set.
volatile long standin_faulty;  // The next kernel faults, which fails all later work.

typedef struct Block { struct Block *next; uintptr_t address; size_t size; long *counter; int imported, kernels; } Block;
typedef struct { int device; } Context;
// One recording of an event. Recording the event again does not affect those who wait for this one.
typedef struct { int reached, users; } Mark;
typedef struct { Mark *mark; } Event;
typedef struct Work {
  struct Work *next;
  enum { NOTHING, COPY, FILL, KERNEL, RECORD, WAIT, CALLBACK, FREE } kind;
  uintptr_t target, source;
  size_t size, width;
  uint32_t pattern;
  int is_from_host;
  int (*run)(const void *data);  // A kernel without this does nothing.
  Mark *mark;
  void (*callback)(void *);
  void *data;
} Work;
typedef struct Stream { struct Stream *next; Context *context; Work *first, *last; int closing; pthread_t thread; } Stream;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed = PTHREAD_COND_INITIALIZER;
static Block *blocks;
static Stream *streams;
static int fault;
static Context contexts[DEVICES] = {{0}, {1}};
static __thread Context *stack[16];
static __thread int depth, in_callback;
#define CURRENT stack[depth]

static int broken(int status, const char *function, const char *rule) {
  fprintf(stderr, "stand-in: %s: %s\n", function, rule);
  FILE *rules = getenv("STANDIN_RULES") ? fopen(getenv("STANDIN_RULES"), "a") : NULL;
  if (rules) {
    fprintf(rules, "%s: %s\n", function, rule);
    fclose(rules);
  }
  return status;
}
#define TRY(call) for (int status = (call); status;) return status
#define REQUIRE(condition, status, rule) if (!(condition)) return broken(status, __func__, rule)
#define ENTER REQUIRE(!in_callback, NOT_PERMITTED, "called from a host callback")
#define LOCKED for (int once = !pthread_mutex_lock(&lock); once; once = pthread_mutex_unlock(&lock))
#define AWAIT(condition) while (!(condition)) pthread_cond_wait(&changed, &lock)

static void *duplicate(const void *data, size_t size) { return memcpy(malloc(size), data, size); }

static int push_context(Context *context) { stack[++depth] = context; return OK; }

static int pop_context(Context **context) {
  REQUIRE(depth, INVALID_CONTEXT, "no context was pushed");
  if (context) *context = CURRENT;
  depth--;
  return OK;
}

// GPU 0 is the first one that the variable leaves visible.
static int physical(int device, const char *variable) { return device + (getenv(variable) ? atoi(getenv(variable)) : 0); }

static int write_address(char *text, int size, int device) {
  snprintf(text, size, "0000:%02X:00.0", 0xA0 + device);
  return OK;
}

static int idle(void) {
  for (Stream *stream = streams; stream; stream = stream->next)
    if (stream->first) return 0;
  return 1;
}

__attribute__((destructor)) static void unload(void) {
  if (!idle()) broken(0, "exit", "work is still running as the library unloads");
}

// Memory

static int add_block(uintptr_t address, size_t size, long *counter, int imported) {
  Block *block = malloc(sizeof *block);
  LOCKED {
    *block = (Block){blocks, address, size, counter, imported};
    blocks = block;
    if (counter) *counter += size;
  }
  return OK;
}

static int allocate(void **address, size_t size, uintptr_t tag, volatile long *counter) {
  *address = NULL;
  if (!size) return OK;
  if (size > standin_capacity || (counter && *counter + size > standin_capacity) || posix_memalign(address, 256, size))
    return OUT_OF_MEMORY;
  poison(*address, size < MOST_POISONED ? size : MOST_POISONED);
  *address = (void *)((uintptr_t)*address | tag);
  return add_block((uintptr_t)*address, size, (long *)counter, 0);
}

static int allocate_device(void **address, size_t size) { return allocate(address, size, ON_DEVICE, &standin_device_bytes); }

static int allocate_host(void **address, size_t size, unsigned flags) {
  return allocate(address, size, 0, flags & WRITE_COMBINED ? &standin_write_combined_bytes : NULL);
}

static int remove_block(uintptr_t address) {
  Block **link = &blocks;
  while (*link && (*link)->address != address) link = &(*link)->next;
  REQUIRE(*link || !address, INVALID_VALUE, "this is not the start of an allocation");
  Block *block = *link;
  if (!block) return OK;
  REQUIRE(!block->kernels, INVALID_VALUE, "a kernel that is running uses this memory");
  *link = block->next;
  if (block->counter) *block->counter -= block->size;
  if (!block->imported) free((void *)(address & ~ON_DEVICE));
  free(block);
  return OK;
}

// Freeing waits for the device.
static int release(void *address) {
  int status = OK;
  LOCKED {
    AWAIT(idle());
    status = remove_block((uintptr_t)address);
  }
  return status;
}

static Block *find_block(uintptr_t address, size_t size) {
  Block *block = blocks;
  while (block && !(address >= block->address && address + size <= block->address + block->size)) block = block->next;
  return block;
}

static char *resolve(uintptr_t address, size_t size) {
  if (find_block(address, size)) return (char *)(address & ~ON_DEVICE);
  fault = broken(ILLEGAL_ADDRESS, "a transfer", "its range does not lie in a live allocation");
  return NULL;
}

// Streams and events

static void drop(Mark *mark) {
  if (mark && !--mark->users) free(mark);
}

// With the lock held.
static void perform(Work *work) {
  char *target = (work->kind == COPY || work->kind == FILL) && work->size ? resolve(work->target, work->size) : NULL;
  if (work->kind == COPY && target) {
    char *source = work->data ? work->data : work->is_from_host ? (char *)work->source : resolve(work->source, work->size);
    if (source) memmove(target, source, work->size);
    free(work->data);
  }
  if (work->kind == FILL && target)
    for (size_t at = 0; at < work->size; at += work->width) memcpy(target + at, &work->pattern, work->width);
  if (work->kind == FREE) remove_block(work->target);
  if (work->kind == RECORD) work->mark->reached = 1;
  if (work->kind == WAIT && work->mark) AWAIT(work->mark->reached);
  drop(work->mark);
  if (work->kind != KERNEL && work->kind != CALLBACK) return;
  pthread_mutex_unlock(&lock);
  if (work->kind == KERNEL) {
    do usleep(KERNEL_MICROSECONDS); while (standin_paused);
  } else {
    in_callback = 1;
    work->callback(work->data);
    in_callback = 0;
  }
  pthread_mutex_lock(&lock);
  if (work->kind != KERNEL) return;
  if (standin_faulty || (work->run && !fault && work->run(work->data))) fault = ILLEGAL_ADDRESS;
  free(work->data);
  standin_launches++;
}

static void *serve(void *argument) {
  Stream *stream = argument;
  LOCKED for (;;) {
    AWAIT(stream->first || stream->closing);
    Work *work = stream->first;
    if (!work) break;
    perform(work);
    stream->first = work->next;
    free(work);
    pthread_cond_broadcast(&changed);
  }
  return NULL;
}

static void append(Stream *stream, Work work) {
  Work *copy = duplicate(&work, sizeof work);
  *(stream->first ? &stream->last->next : &stream->first) = copy;
  stream->last = copy;
  pthread_cond_broadcast(&changed);
}

static int enqueue(Stream *stream, Work work) {
  if (fault) return fault;
  LOCKED append(stream, work);
  return OK;
}

static int create_stream(Stream **created) {
  Stream *stream = *created = calloc(1, sizeof *stream);
  stream->context = CURRENT;
  LOCKED {
    stream->next = streams;
    streams = stream;
  }
  return pthread_create(&stream->thread, NULL, serve, stream) ? OUT_OF_MEMORY : OK;
}

static int destroy_stream(Stream *stream) {
  LOCKED {
    stream->closing = 1;
    pthread_cond_broadcast(&changed);
  }
  return pthread_join(stream->thread, NULL) ? INVALID_VALUE : OK;
}

// The handles 0 and 1 name the default stream of the current device.
static Stream *named(Stream *stream) {
  static pthread_mutex_t making = PTHREAD_MUTEX_INITIALIZER;
  static Stream *defaults[DEVICES];
  if ((uintptr_t)stream > 1) return stream;
  Stream **found = &defaults[CURRENT ? CURRENT->device : 0];
  pthread_mutex_lock(&making);
  if (!*found) create_stream(found);
  pthread_mutex_unlock(&making);
  return *found;
}

static int await_device(void) {
  LOCKED AWAIT(idle());
  return fault;
}

static int await_stream(Stream *stream) {
  LOCKED AWAIT(!stream->first);
  return fault;
}

static int create_event(Event **event) { return (*event = calloc(1, sizeof **event)) ? OK : OUT_OF_MEMORY; }

static int destroy_event(Event *event) {
  LOCKED drop(event->mark);
  free(event);
  return OK;
}

static int record_event(Event *event, Stream *stream) {
  if (fault) return fault;
  LOCKED {
    drop(event->mark);
    event->mark = malloc(sizeof(Mark));
    *event->mark = (Mark){0, 2};
    append(stream, (Work){.kind = RECORD, .mark = event->mark});
  }
  return OK;
}

static int follow_event(Stream *stream, Event *event) {
  LOCKED if (event->mark) {
    event->mark->users++;
    append(stream, (Work){.kind = WAIT, .mark = event->mark});
  }
  return fault;
}

static int await_event(Event *event, int block) {
  int reached = 1;
  LOCKED if (event->mark) {
    Mark *mark = event->mark;
    mark->users++;
    AWAIT(mark->reached || !block);
    reached = mark->reached;
    drop(mark);
  }
  return fault ? fault : reached ? OK : NOT_READY;
}

// Work

static int copy_work(Work *work, uintptr_t target, uintptr_t source, size_t size) {
  REQUIRE(target + size <= source || source + size <= target, INVALID_VALUE, "the ranges overlap");
  *work = (Work){.kind = COPY, .target = target, .source = source, .size = size};
  return OK;
}

static int copy(uintptr_t target, uintptr_t source, size_t size, Stream *stream) {
  Work work;
  TRY(copy_work(&work, target, source, size));
  return enqueue(stream, work);
}

// Pageable memory is read before the call returns.
static int upload(uintptr_t target, const void *source, size_t size, Stream *stream) {
  return enqueue(stream, (Work){.kind = COPY, .target = target, .size = size, .data = duplicate(source, size)});
}

static int fill_work(Work *work, uintptr_t target, uint32_t pattern, size_t width, size_t count) {
  REQUIRE(target % width == 0, INVALID_VALUE, "the address is not aligned to the pattern");
  *work = (Work){.kind = FILL, .target = target, .size = width * count, .width = width, .pattern = pattern};
  return OK;
}

static int fill(uintptr_t target, uint32_t pattern, size_t width, size_t count, Stream *stream) {
  Work work;
  TRY(fill_work(&work, target, pattern, width, count));
  return enqueue(stream, work);
}

static int check_launch(unsigned x, unsigned y, unsigned z, unsigned threads) {
  REQUIRE(x && y && z && threads, INVALID_VALUE, "the launch is empty");
  REQUIRE(x <= INT32_MAX && y <= 65535 && z <= 65535 && threads <= 1024, INVALID_VALUE, "the launch is too large");
  return OK;
}

static int call_back(Stream *stream, void (*callback)(void *), void *data) {
  return enqueue(stream, (Work){.kind = CALLBACK, .callback = callback, .data = data});
}

static int any_handle(void **handle) { *handle = contexts; return OK; }
