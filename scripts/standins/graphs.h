// CUDA's graphs. Only the dependencies that are given order the nodes, and otherwise the last one runs first.

enum { HOST_MEMORY = 1 };

typedef struct Graph Graph;
typedef struct Node {
  struct Node *earlier;
  Graph *graph;
  size_t number;
  Work work;
  int is_placed;
  size_t count;
  struct Node *dependencies[];
} Node;
struct Graph { Node *last; size_t count; };
typedef struct { size_t count; Work works[]; } Executable;

// CUDA_KERNEL_NODE_PARAMS, CUDA_MEMSET_NODE_PARAMS and CUDA_MEMCPY3D, as version 11.3 has them.
typedef struct { Function *function; Triple grid, threads; unsigned dynamic_bytes; void **arguments, **extra; } KernelNode;
typedef struct { uintptr_t target; size_t pitch; unsigned pattern, width; size_t count, height; } FillNode;
typedef struct { size_t x, y, z, level; int memory; uintptr_t host, device; void *array, *reserved; size_t pitch, height; } Side;
typedef struct { Side source, target; size_t size, height, depth; } CopyNode;

volatile long standin_graph_launches;

static Work cloned(Work work) {
  if (work.data) work.data = duplicate(work.data, work.size);
  return work;
}

static int latest_first(const void *a, const void *b) {
  const Node *first = *(Node *const *)a, *second = *(Node *const *)b;
  return (first->number < second->number) - (first->number > second->number);
}

static int add_node(Node **added, Graph *graph, Node *const *dependencies, size_t count, Work work) {
  for (size_t at = 0; at < count; at++)
    REQUIRE(dependencies[at] && dependencies[at]->graph == graph, INVALID_VALUE, "a dependency is no node of this graph");
  Node *node = malloc(sizeof(Node) + count * sizeof(Node *));
  *node = (Node){.earlier = graph->last, .graph = graph, .number = graph->count++, .work = work, .count = count};
  if (count) memcpy(node->dependencies, dependencies, count * sizeof(Node *));
  qsort(node->dependencies, count, sizeof(Node *), latest_first);
  *added = graph->last = node;
  return OK;
}

static uintptr_t address_of(const Side *side) { return (side->memory == HOST_MEMORY ? side->host : side->device) + side->x; }

static int copy_node_work(Work *work, const CopyNode *node) {
  REQUIRE(node->height == 1 && node->depth == 1, NOT_SUPPORTED, "the stand-in copies only one row");
  REQUIRE(node->size, INVALID_VALUE, "the copy is empty");
  TRY(copy_work(work, address_of(&node->target), address_of(&node->source), node->size));
  work->is_from_host = node->source.memory == HOST_MEMORY;  // It is read at each launch, and need not be pinned.
  return OK;
}

static int fill_node_work(Work *work, const FillNode *node) {
  REQUIRE(node->height == 1, NOT_SUPPORTED, "the stand-in fills only one row");
  REQUIRE(node->width == 1 || node->width == 2 || node->width == 4, INVALID_VALUE, "an element has 1, 2 or 4 bytes");
  REQUIRE(node->count, INVALID_VALUE, "the fill is empty");
  return fill_work(work, node->target, node->pattern, node->width, node->count);
}

static void place(Node *node, Executable *executable) {
  if (node->is_placed) return;
  node->is_placed = 1;
  for (size_t at = 0; at < node->count; at++) place(node->dependencies[at], executable);
  executable->works[executable->count++] = cloned(node->work);
}

static int instantiate(Executable **made, Graph *graph) {
  *made = calloc(1, sizeof(Executable) + graph->count * sizeof(Work));
  for (Node *node = graph->last; node; node = node->earlier) node->is_placed = 0;
  for (Node *node = graph->last; node; node = node->earlier) place(node, *made);
  return OK;
}

static int launch_graph(Executable *executable, Stream *stream) {
  if (fault) return fault;
  LOCKED {
    for (size_t at = 0; at < executable->count; at++) append(stream, cloned(executable->works[at]));
    standin_graph_launches++;
  }
  return OK;
}

static int destroy_graph(Graph *graph) {
  for (Node *node; (node = graph->last); free(node)) {
    graph->last = node->earlier;
    free(node->work.data);
  }
  free(graph);
  return OK;
}

static int destroy_executable(Executable *executable) {
  for (size_t at = 0; at < executable->count; at++) free(executable->works[at].data);
  free(executable);
  return OK;
}
