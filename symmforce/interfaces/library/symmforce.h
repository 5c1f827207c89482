/* The C interface of a model that `symmforce export` has written. Its units are eV and Å. */

#ifndef SYMMFORCE_H
#define SYMMFORCE_H

#include <stddef.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A library of another version has other structures, so compare `symmforce_version` with this first. */
#define SYMMFORCE_VERSION 1

typedef struct {
  int elements;
  const char *const *symbols; /* An atom's element is an index into these. */
  double cutoff;
  double smearing;          /* of its charges, or 0 if it has none */
  double uncertainty_limit; /* eV/Å, above which an atom is outside the data; 0 if it has no uncertainty */
  size_t shared_bytes;      /* the most that `share` is asked to send for an atom */
} symmforce_model;

/* The sites are the caller's own atoms, followed by ghosts: periodic images, or the atoms of other processes. */
typedef struct {
  int sites;
  int centers;
  const int *center;          /* [centers] the own atoms */
  const double *positions;    /* [sites][3] */
  const int *element;         /* [sites] */
  const int *counts;          /* [sites] of each own atom's neighbours */
  int *const *neighbors;      /* [sites][count] all sites within the cutoff, and any others; the top 3 bits are ignored */

  void *context; /* for the next three */
  /* Copy each own atom's `bytes` at rows + site * stride to all its ghosts. It may be NULL if there are none. */
  void (*share)(void *context, char *rows, size_t stride, size_t bytes);
  /* Replace the values by their sums over all processes. It may be NULL if there is only one. */
  void (*sum)(void *context, double *values, int count);
  /* For a model with charges: write each own atom's potential in V, from all charges and their images, with the
     pair potential erf(r / (sqrt(2) * smearing)) / r and without the atom's own charge. The caller adds that sum's
     energy, forces and virial to the results itself. */
  void (*potentials)(void *context, const double *charges, double *potentials);
} symmforce_system;

/* The library adds to the arrays, of which all but the forces may be NULL. Each has a row for each site, and what
   a ghost gets belongs to its atom. A virial is the stress times minus the volume. */
typedef struct {
  double energy;
  double *forces;       /* [sites][3] */
  double *energies;     /* [sites] */
  double *virials;      /* [sites][6] xx yy zz xy xz yz */
  double *heat_virials; /* [sites][9] those and yx zx zy. The heat current is the sum of E * v + heat_virial @ v. */
  double *uncertainty;  /* [sites] eV/Å. This one is overwritten, and only for the own atoms. */
} symmforce_results;

typedef struct symmforce_workspace symmforce_workspace;

int symmforce_version(void);
const symmforce_model *symmforce_describe(void);

/* A workspace serves one thread, from call to call. */
symmforce_workspace *symmforce_create(void);
void symmforce_destroy(symmforce_workspace *workspace);

/* It returns NULL, or the cause of a failure. All processes must call it together, and ask for the same results. */
const char *symmforce_compute(symmforce_workspace *workspace, const symmforce_system *system,
                              symmforce_results *results);

#ifdef __cplusplus
}
#endif

#endif
