/* What library.c and the generated model.h agree on. */

#include <stdint.h>

/* The arguments of the kernel `sites` that change from call to call, under its names for them. */
typedef struct {
  int64_t *atoms, *element, *first;
  int32_t *site, *far_site, *reply_row, *pair;
  real *vectors, *vectors_tangent, *vectors_bar, *energy, *novelty, *lever;
  real *messages, *replies, *next_messages, *next_replies, *readouts, *readouts_bar, *workspace;
  int64_t member_size, wants_novelty;
} Arguments;

typedef void Kernel(const int64_t *table, int64_t start, int64_t stop, int64_t task, int64_t thread);

/* A `SiteForm`. Its workspace has `scratch` reals, and then a member for each atom of a block. */
typedef struct {
  void (*run)(const Arguments *arguments, int64_t atoms, int machine);
  int depth, only_sends;
  size_t scratch, member, chunk; /* A member has `member` reals, and `chunk` more for each CHUNK edges. */
} Pass;

/* The plain or the dual passes, the reals in a row of their messages or replies, and those that neighbours read. */
typedef struct {
  const Pass *passes;
  size_t row, message, reply;
} Form;
