/* The energy, the forces and the uncertainty of a molecule, from an XYZ file on the standard input.

       cc example.c ./model.so -o example && ./example < molecule.xyz

   A periodic cell needs its images as further sites, and the function `share`. See symmforce.h. */

#include <stdio.h>
#include <string.h>

#include "symmforce.h"

enum { MOST = 1000 };

int main(void) {
  static double positions[MOST][3], forces[MOST][3], uncertainty[MOST];
  static int center[MOST], element[MOST], counts[MOST], others[MOST][MOST], *neighbors[MOST];
  int atoms;
  char line[4096], symbol[8];
  if (symmforce_version() != SYMMFORCE_VERSION) return puts("The library is of another version."), 1;
  const symmforce_model *model = symmforce_describe();

  if (!fgets(line, sizeof line, stdin) || sscanf(line, "%d", &atoms) != 1 || atoms > MOST) return 1;
  if (!fgets(line, sizeof line, stdin)) return 1;
  for (int i = 0; i < atoms; i++) {
    double *r = positions[i];
    if (!fgets(line, sizeof line, stdin) || sscanf(line, "%7s %lf %lf %lf", symbol, r, r + 1, r + 2) != 4) return 1;
    while (element[i] < model->elements && strcmp(model->symbols[element[i]], symbol)) element[i]++;
    center[i] = i;
    neighbors[i] = others[i];
    for (int j = 0; j < atoms; j++) { /* The library picks those within the cutoff. */
      if (j != i) others[i][counts[i]++] = j;
    }
  }

  symmforce_system system = {.sites = atoms, .centers = atoms, .center = center, .positions = positions[0],
                             .element = element, .counts = counts, .neighbors = neighbors};
  symmforce_results results = {.forces = forces[0], .uncertainty = uncertainty};
  symmforce_workspace *workspace = symmforce_create();
  const char *failure = symmforce_compute(workspace, &system, &results);
  symmforce_destroy(workspace);
  if (failure) return puts(failure), 1;
  printf("%.10f eV\n", results.energy);
  for (int i = 0; i < atoms; i++) printf("%.8f %.8f %.8f %.8f\n", forces[i][0], forces[i][1], forces[i][2], uncertainty[i]);
  return 0;
}
