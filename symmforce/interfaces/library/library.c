/* A force call on a caller's neighbour list. It takes tiles of atoms through the kernels in model.h, as
   backends/cpu/stepping/tiles.py does for our own engine. */

#include <math.h>
#include <setjmp.h>
#include <stdlib.h>
#include <string.h>

#include "symmforce.h"

#include "model.h"

#define PUBLIC __attribute__((visibility("default")))

enum { TILE = 2 * BLOCK, SORTED_RUN = 2048, SITE_BITS = 0x1FFFFFFF };
enum { ORDER, TILE_INTEGERS, TILE_REALS, KERNEL, MESSAGES, READOUT_ROWS, CHARGE_ROWS, NOVELTY,
       SITE_TILES, WAITING, WAITING_ROWS, DUE, BUFFERS };
enum { RAW, LOG_SOFTNESS, LINEAR, QUADRATIC }; /* the readouts of a structure without spin */

struct symmforce_workspace {
  void *buffers[BUFFERS];
  size_t sizes[BUFFERS];
  jmp_buf out_of_memory;
};

/* A reply takes the place of its atom's message, which halves the memory. Until the last neighbour has read that
   message, the reply waits in a row of its own. Few wait at a time if the atoms are sorted in space. */
typedef struct {
  int site, next; /* `next` is the row after this one in its list, or -1. */
} Waiting;

typedef struct {
  int *tile_of;     /* for each site, and 0 for a ghost */
  int *due;         /* for each tile, the list of the rows that wait for it */
  Waiting *waiting; /* for each row */
  int vacant, used; /* the list of the rows that are free again, and the number that were ever taken */
} Replies;

/* One force call. */
typedef struct {
  symmforce_workspace *workspace;
  const symmforce_system *system;
  symmforce_results *results;
  int machine, most_edges;
  int *order; /* the own atoms, in runs of one element */
  real *novelty;
  Arguments tile;
  Replies replies;
} Call;

/* At least this many bytes, which start on a cache line and keep their contents unless they grow. */
static void *reserve(Call *call, int buffer, size_t bytes) {
  symmforce_workspace *workspace = call->workspace;
  if (bytes >= workspace->sizes[buffer]) {
    free(workspace->buffers[buffer]);
    workspace->sizes[buffer] = 0;
    workspace->buffers[buffer] = calloc(bytes + bytes / 8 + 128, 1);
    if (!workspace->buffers[buffer]) longjmp(workspace->out_of_memory, 1);
    workspace->sizes[buffer] = bytes + bytes / 8 + 1;
  }
  return (void *)(((uintptr_t)workspace->buffers[buffer] + 63) / 64 * 64);
}

/* The index of the best kernels that this CPU runs, or -1. SYMMFORCE_AVX512=0 passes over those. */
static int best_machine(void) {
#ifdef __x86_64__
  const char *allowed = getenv("SYMMFORCE_AVX512");
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return -1;
  return __builtin_cpu_supports("avx512vl") && __builtin_cpu_supports("avx512dq") &&
         __builtin_cpu_supports("avx512bw") && !(allowed && *allowed == '0');
#else
  return 0;
#endif
}

/* The kernels' blocks are full only if neighbouring atoms of the order have one element. */
static void sort_by_element(Call *call) {
  const symmforce_system *system = call->system;
  for (int start = 0; start < system->centers; start += SORTED_RUN) {
    int stop = start + SORTED_RUN < system->centers ? start + SORTED_RUN : system->centers;
    int places[ELEMENTS + 1] = {0};
    for (int k = start; k < stop; k++) places[system->element[system->center[k]] + 1]++;
    for (int element = 0; element < ELEMENTS; element++) places[element + 1] += places[element];
    for (int k = start; k < stop; k++) {
      call->order[start + places[system->element[system->center[k]]]++] = system->center[k];
    }
  }
}

static void allocate_tile(Call *call) {
  Arguments *tile = &call->tile;
  size_t edges = (size_t)TILE * call->most_edges + 1;
  tile->atoms = reserve(call, TILE_INTEGERS, 8 * (3 * TILE + 1) + 4 * (2 * TILE + 2 * edges));
  for (int member = 0; member < TILE; member++) tile->atoms[member] = member;
  tile->element = tile->atoms + TILE;
  tile->first = tile->element + TILE;
  tile->site = (int32_t *)(tile->first + TILE + 1);
  tile->reply_row = tile->site + TILE;
  tile->far_site = tile->reply_row + TILE;
  tile->pair = tile->far_site + edges;
  tile->energy = reserve(call, TILE_REALS, sizeof(real) * (2 * TILE + 3 + 9 * edges));
  tile->novelty = tile->energy + TILE;
  tile->lever = tile->novelty + TILE;
  tile->vectors = tile->lever + 3;
  tile->vectors_bar = tile->vectors + 3 * edges;
  tile->vectors_tangent = tile->vectors_bar + 3 * edges;
  memset(tile->vectors_tangent, 0, sizeof(real) * 3 * edges);
}

/* Fill the tile with the edges of the atoms from `start` on, and return how many atoms it has. To spare a branch,
   each candidate is written, and overwritten if it lies beyond the cutoff. */
static int pick_edges(Call *call, int start) {
  const symmforce_system *system = call->system;
  const double *positions = system->positions;
  const int *elements = system->element;
  Arguments *tile = &call->tile;
  real *restrict vectors = tile->vectors;
  int32_t *restrict far_site = tile->far_site, *restrict pair = tile->pair;
  int count = system->centers - start < TILE ? system->centers - start : TILE;
  size_t edge = 0;
  tile->first[0] = 0;
  for (int member = 0; member < count; member++) {
    size_t i = tile->site[member] = call->order[start + member], first = edge;
    const int *neighbors = system->neighbors[i], candidates = system->counts[i];
    const double xi = positions[3 * i], yi = positions[3 * i + 1], zi = positions[3 * i + 2];
    for (int k = 0; k < candidates; k++) {
      size_t j = neighbors[k] & SITE_BITS;
      double x = positions[3 * j] - xi, y = positions[3 * j + 1] - yi, z = positions[3 * j + 2] - zi;
      vectors[3 * edge] = x, vectors[3 * edge + 1] = y, vectors[3 * edge + 2] = z;
      far_site[edge] = j;
      edge += x * x + y * y + z * z < CUTOFF * CUTOFF;
    }
    for (size_t k = first; k < edge; k++) pair[k] = elements[i] * ELEMENTS + elements[far_site[k]];
    tile->element[member] = elements[i];
    tile->first[member + 1] = edge;
  }
  return count;
}

/* The places of a 3 x 3 tensor's entries among `heat_virials`. */
static const int PLACE[3][3] = {{0, 3, 4}, {6, 1, 5}, {7, 8, 2}};

/* Each end of an edge gets half of the symmetric part of -r (x) g, and its far end the whole for the heat. */
static void add_virials(Call *call, int member) {
  const Arguments *tile = &call->tile;
  double *virials = call->results->virials, *heat = call->results->heat_virials;
  for (int64_t edge = tile->first[member]; edge < tile->first[member + 1]; edge++) {
    const real *r = tile->vectors + 3 * edge, *g = tile->vectors_bar + 3 * edge;
    size_t i = tile->site[member], j = tile->far_site[edge];
    for (int a = 0; a < 3; a++) {
      for (int b = 0; heat && b < 3; b++) heat[9 * j + PLACE[a][b]] -= r[a] * g[b];
      for (int b = a; virials && b < 3; b++) {
        double half = (r[a] * g[b] + r[b] * g[a]) / 4;
        virials[6 * i + PLACE[a][b]] -= half;
        virials[6 * j + PLACE[a][b]] -= half;
      }
    }
  }
}

/* With g = dE/d(edge vector), an edge gives its centre +g and its neighbour -g. */
static void add_forces(Call *call, const Pass *pass, int count) {
  const Arguments *tile = &call->tile;
  symmforce_results *results = call->results;
  double *restrict forces = results->forces;
  for (int member = 0; member < count; member++) {
    size_t i = tile->site[member];
    double energy = tile->energy[member] + (pass->depth ? 0 : OFFSETS[tile->element[member]]), x = 0, y = 0, z = 0;
    for (int64_t edge = tile->first[member]; edge < tile->first[member + 1]; edge++) {
      const real *g = tile->vectors_bar + 3 * edge;
      double *other = forces + 3 * (size_t)tile->far_site[edge];
      other[0] -= g[0], other[1] -= g[1], other[2] -= g[2];
      x += g[0], y += g[1], z += g[2];
    }
    forces[3 * i] += x, forces[3 * i + 1] += y, forces[3 * i + 2] += z;
    results->energy += energy + 0 * (x + y + z); /* A force that is not finite must show in the energy. */
    if (results->energies) results->energies[i] += energy;
    if (tile->wants_novelty && !pass->depth) call->novelty[i] = tile->novelty[member];
    if (results->virials || results->heat_virials) add_virials(call, member);
  }
}

/* The heat that messages carry along one axis. The dual kernels give each g times its lever, as in heat.py. */
static void add_carried_heat(Call *call, int axis, int count) {
  const Arguments *tile = &call->tile;
  for (int member = 0; member < count; member++) {
    for (int64_t edge = tile->first[member]; edge < tile->first[member + 1]; edge++) {
      for (int b = 0; b < 3; b++) {
        double *heat = call->results->heat_virials + PLACE[axis][b];
        heat[9 * (size_t)tile->far_site[edge]] += tile->vectors_bar[3 * edge + b];
        heat[9 * (size_t)tile->site[member]] -= tile->vectors_bar[3 * edge + b];
      }
    }
  }
}

static void share(Call *call, real *rows, size_t stride, size_t width) {
  const symmforce_system *system = call->system;
  if (system->share) system->share(system->context, (char *)rows, stride * sizeof(real), width * sizeof(real));
}

/* Rows that are never taken cost no memory, since their pages are never written. */
static void allocate_replies(Call *call, const Form *form) {
  const symmforce_system *system = call->system;
  Replies *replies = &call->replies;
  size_t due_bytes = (system->centers / TILE + 1) * sizeof(int), site_bytes = system->sites * sizeof(int);
  call->tile.replies = reserve(call, WAITING_ROWS, system->centers * form->row * sizeof(real));
  replies->waiting = reserve(call, WAITING, system->centers * sizeof(Waiting));
  replies->due = memset(reserve(call, DUE, due_bytes), -1, due_bytes);
  replies->tile_of = memset(reserve(call, SITE_TILES, site_bytes), 0, site_bytes);
  for (int k = 0; k < system->centers; k++) replies->tile_of[call->order[k]] = k / TILE;
  replies->vacant = -1;
  replies->used = 0;
}

/* Give each atom of the tile a row to wait in. Every edge has a reverse, so its readers are its own neighbours. */
static void hold_replies(Call *call, int count) {
  Arguments *tile = &call->tile;
  Replies *replies = &call->replies;
  for (int member = 0; member < count; member++) {
    int last_reader = replies->tile_of[tile->site[member]];
    for (int64_t edge = tile->first[member]; edge < tile->first[member + 1]; edge++) {
      int reader = replies->tile_of[tile->far_site[edge]];
      if (reader > last_reader) last_reader = reader;
    }
    int row = replies->vacant;
    if (row < 0) row = replies->used++;
    else replies->vacant = replies->waiting[row].next;
    replies->waiting[row] = (Waiting){tile->site[member], replies->due[last_reader]};
    replies->due[last_reader] = row;
    tile->reply_row[member] = row;
  }
}

/* Write the replies that have waited for this tile over their atoms' messages. */
static void deliver_replies(Call *call, const Form *form, int finished_tile) {
  Replies *replies = &call->replies;
  for (int row = replies->due[finished_tile], next; row >= 0; row = next) {
    Waiting *waiting = &replies->waiting[row];
    real *place = call->tile.messages + waiting->site * form->row;
    memcpy(place, call->tile.replies + row * form->row, form->row * sizeof(real));
    next = waiting->next;
    waiting->next = replies->vacant;
    replies->vacant = row;
  }
}

/* One pass over all own atoms. The dual form has the `axis` of its lever, and the plain one -1. */
static void run_pass(Call *call, const Form *form, const Pass *pass, int axis) {
  Arguments *tile = &call->tile;
  size_t round_size = call->system->sites * form->row;
  real *messages = reserve(call, MESSAGES, ROUNDS * round_size * sizeof(real));
  int has_replies = pass->depth && !pass->only_sends;
  tile->messages = pass->depth ? messages + (pass->depth - 1) * round_size : NULL;
  tile->next_messages = tile->next_replies = messages + pass->depth * round_size;
  if (has_replies) allocate_replies(call, form);
  tile->member_size = pass->member + (call->most_edges + CHUNK - 1) / CHUNK * pass->chunk;
  tile->workspace = reserve(call, KERNEL, (pass->scratch + BLOCK * tile->member_size) * sizeof(real));
  for (int k = 0; k < 3; k++) tile->lever[k] = k == axis;
  for (int start = 0; start < call->system->centers; start += TILE) {
    int count = pick_edges(call, start);
    if (has_replies) hold_replies(call, count);
    pass->run(tile, count, call->machine);
    if (has_replies) deliver_replies(call, form, start / TILE);
    if (!pass->only_sends && axis < 0) add_forces(call, pass, count);
    if (!pass->only_sends && axis >= 0) add_carried_heat(call, axis, count);
  }
  if (pass->only_sends && pass->depth < ROUNDS) share(call, tile->next_messages, form->row, form->message);
  if (has_replies) share(call, tile->messages, form->row, form->reply);
}

/* `model.sharing` for a neutral structure without spin, and the readouts' cotangents as in cpu/charges.py. */
static void share_charges(Call *call) {
  const symmforce_system *system = call->system;
  double *charges = reserve(call, CHARGE_ROWS, 3 * sizeof(double) * system->sites);
  double *potentials = charges + system->sites, *shares = potentials + system->sites;
  double totals[2] = {0, 0}, mean_shift_bar = 0; /* The totals are of the softness and of the raw charge. */
  for (int k = 0; k < system->centers; k++) {
    size_t i = system->center[k];
    totals[0] += shares[i] = exp(call->tile.readouts[READOUTS * i + LOG_SOFTNESS]);
    totals[1] += charges[i] = call->tile.readouts[READOUTS * i + RAW];
  }
  if (system->sum) system->sum(system->context, totals, 2);
  for (int k = 0; k < system->centers; k++) {
    size_t i = system->center[k];
    shares[i] /= totals[0];
    charges[i] -= shares[i] * totals[1];
  }
  system->potentials(system->context, charges, potentials);
  for (int k = 0; k < system->centers; k++) {
    size_t i = system->center[k];
    const real *readouts = call->tile.readouts + READOUTS * i;
    double shift = -shares[i] * totals[1], response = readouts[LINEAR] + readouts[QUADRATIC] * shift;
    double energy = OWN_POTENTIAL * charges[i] * charges[i] / 2 + response * shift;
    call->results->energy += energy;
    if (call->results->energies) call->results->energies[i] += energy;
    potentials[i] += OWN_POTENTIAL * charges[i];
    mean_shift_bar += shares[i] * (potentials[i] + response + readouts[QUADRATIC] * shift);
  }
  if (system->sum) system->sum(system->context, &mean_shift_bar, 1);
  for (int k = 0; k < system->centers; k++) {
    size_t i = system->center[k];
    const real *readouts = call->tile.readouts + READOUTS * i;
    real *bar = memset(call->tile.readouts_bar + READOUTS * i, 0, READOUTS * sizeof(real));
    double shift = -shares[i] * totals[1], raw_bar = potentials[i] - mean_shift_bar;
    bar[RAW] = raw_bar;
    bar[LOG_SOFTNESS] = shift * (raw_bar + readouts[LINEAR] + 2 * readouts[QUADRATIC] * shift);
    bar[LINEAR] = shift;
    bar[QUADRATIC] = shift * shift;
  }
}

/* `model.uncertainty`, from each atom's novelty and its neighbours'. */
static void write_uncertainty(Call *call) {
  const Arguments *tile = &call->tile;
  share(call, call->novelty, 1, 1);
  for (int start = 0; start < call->system->centers; start += TILE) {
    for (int count = pick_edges(call, start), member = 0; member < count; member++) {
      double weighted = 0, weights = TINY, neighbors = TINY;
      for (int64_t edge = tile->first[member]; edge < tile->first[member + 1]; edge++) {
        const real *r = tile->vectors + 3 * edge;
        double x = sqrt(r[0] * r[0] + r[1] * r[1] + r[2] * r[2]) / CUTOFF, weight = (1 - x) * (1 - x) * (1 - x);
        double fourth_power = x * x * x * x;
        weighted += weight * call->novelty[tile->far_site[edge]];
        weights += weight;
        neighbors += 1 - fourth_power * fourth_power;
      }
      double deficit = DEFICIT_SLOPE * fmax(DEFICIT_ONSET - neighbors / SPARSEST[tile->element[member]], 0);
      double novelty = (call->novelty[tile->site[member]] + weighted / weights) / 2;
      call->results->uncertainty[tile->site[member]] = sqrt(novelty + deficit * deficit);
    }
  }
}

static void compute(Call *call) {
  const symmforce_system *system = call->system;
  call->order = reserve(call, ORDER, system->centers * sizeof(int));
  sort_by_element(call);
  allocate_tile(call);
  call->tile.wants_novelty = call->results->uncertainty != NULL;
  if (call->tile.wants_novelty) call->novelty = reserve(call, NOVELTY, system->sites * sizeof(real));
  if (MODEL.smearing) {
    call->tile.readouts = reserve(call, READOUT_ROWS, 2 * READOUTS * sizeof(real) * system->sites);
    call->tile.readouts_bar = call->tile.readouts + READOUTS * (size_t)system->sites;
  }
  for (const Pass *pass = PLAIN.passes; pass->run; pass++) {
    if (MODEL.smearing && !pass->only_sends && pass->depth == ROUNDS) share_charges(call);
    run_pass(call, &PLAIN, pass, -1);
  }
  if (call->tile.wants_novelty) write_uncertainty(call);
  for (int axis = 0; call->results->heat_virials && axis < 3; axis++) {
    for (const Pass *pass = DUAL.passes; pass->run; pass++) run_pass(call, &DUAL, pass, axis);
  }
}

PUBLIC const char *symmforce_compute(symmforce_workspace *workspace, const symmforce_system *system,
                                     symmforce_results *results) {
  Call call = {.workspace = workspace, .system = system, .results = results, .machine = best_machine()};
  if (call.machine < 0) return "this CPU lacks AVX2";
  if (MODEL.smearing && !system->potentials) return "a model with charges needs the function `potentials`";
  if (MODEL.smearing && results->heat_virials) return "a model with charges has no exact heat current";
  if (!MODEL.uncertainty_limit && results->uncertainty) return "this model has no uncertainty";
  if ((ROUNDS || results->uncertainty) && system->sites > system->centers && !system->share) {
    return "ghosts need the function `share`";
  }
  for (int k = 0; k < system->centers; k++) {
    int i = system->center[k];
    if (system->element[i] < 0 || system->element[i] >= ELEMENTS) return "an atom is of no element of the model";
    if (system->counts[i] > call.most_edges) call.most_edges = system->counts[i];
  }
  if (setjmp(workspace->out_of_memory)) return "there is too little memory";
  results->energy = 0;
  compute(&call);
  return isfinite(results->energy) ? NULL : "a force is not finite: atoms coincide, or the simulation blew up";
}

PUBLIC int symmforce_version(void) { return SYMMFORCE_VERSION; }

PUBLIC const symmforce_model *symmforce_describe(void) { return &MODEL; }

PUBLIC symmforce_workspace *symmforce_create(void) { return calloc(1, sizeof(symmforce_workspace)); }

PUBLIC void symmforce_destroy(symmforce_workspace *workspace) {
  for (int buffer = 0; workspace && buffer < BUFFERS; buffer++) free(workspace->buffers[buffer]);
  free(workspace);
}
