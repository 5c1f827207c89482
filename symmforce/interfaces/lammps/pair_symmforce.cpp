// pair_style symmforce. All physics is in the model's library; this gives it LAMMPS's atoms, its communication
// and its sum over charges. MIT licence.

#include "pair_symmforce.h"

#include "atom.h"
#include "comm.h"
#include "error.h"
#include "force.h"
#include "kspace.h"
#include "memory.h"
#include "modify.h"
#include "neigh_list.h"
#include "neighbor.h"
#include "platform.h"
#include "update.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iterator>

using namespace LAMMPS_NS;

static constexpr double LEAST_CHARGE = 1e-10;    // A potential is read from an energy, so no charge may be 0.

static constexpr double LEAST_WEIGHT = 1e-100;   // LAMMPS lists a bonded pair only if it has a weight.
static constexpr int GROUP_ALL = 1;              // the bit of the group `all` in an atom's mask

static int doubles_in(size_t bytes)
{
  return (bytes + sizeof(double) - 1) / sizeof(double);
}

PairSymmForce::PairSymmForce(LAMMPS *lmp) : Pair(lmp)
{
  single_enable = restartinfo = 0;
  one_coeff = manybody_flag = 1;
}

PairSymmForce::~PairSymmForce()
{
  unload();
  memory->destroy(setflag);
  memory->destroy(cutsq);
}

void PairSymmForce::unload()
{
  if (workspace) library_destroy(workspace);
  if (library) platform::dlclose(library);
  library = workspace = nullptr;
}

void *PairSymmForce::function(const char *name)
{
  void *found = platform::dlsym(library, name);
  if (!found) error->all(FLERR, "Pair style symmforce needs a library from `symmforce export`, and this lacks {}", name);
  return found;
}

void PairSymmForce::settings(int count, char **words)
{
  if (count != 1) error->all(FLERR, "Pair style symmforce takes one argument, the model's library");
  if (strcmp(update->unit_style, "metal") != 0) error->all(FLERR, "Pair style symmforce needs `units metal`");
  unload();
  std::string path = utils::get_potential_file_path(words[0]);
  if (path.empty()) error->one(FLERR, "Pair style symmforce finds no file {}", words[0]);
  library = platform::dlopen(path[0] == '/' ? path : "./" + path);
  if (!library) error->one(FLERR, "Pair style symmforce cannot load {}: {}", path, platform::dlerror());
  int version = ((decltype(&symmforce_version)) function("symmforce_version"))();
  if (version != SYMMFORCE_VERSION)
    error->all(FLERR, "{} is of version {}, and this pair style of version {}; export both with one release", path,
               version, SYMMFORCE_VERSION);
  model = ((decltype(&symmforce_describe)) function("symmforce_describe"))();
  library_compute = (decltype(library_compute)) function("symmforce_compute");
  library_destroy = (decltype(library_destroy)) function("symmforce_destroy");
  workspace = ((decltype(&symmforce_create)) function("symmforce_create"))();

  cutoff = model->cutoff;
  comm_forward = doubles_in(model->shared_bytes);
  ewaldflag = pppmflag = model->smearing > 0;
  centroidstressflag = model->smearing > 0 ? CENTROID_NOTAVAIL : CENTROID_AVAIL;
}

void PairSymmForce::coeff(int count, char **words)
{
  const int types = atom->ntypes;
  const std::vector<std::string> known(model->symbols, model->symbols + model->elements);
  if (count != 2 + types)
    error->all(FLERR, "Pair style symmforce needs `pair_coeff * *` and an element for each of the {} atom types", types);
  element_of_type.assign(types + 1, -1);
  for (int type = 1; type <= types; type++) {
    const std::string symbol = words[1 + type];
    const auto found = std::find(known.begin(), known.end(), symbol);
    if (found != known.end())
      element_of_type[type] = found - known.begin();
    else if (symbol != "NULL")
      error->all(FLERR, "The model never saw {}; it knows {}", symbol, utils::join_words(known, ", "));
  }
  if (!allocated) {
    memory->create(setflag, types + 1, types + 1, "pair:setflag");
    memory->create(cutsq, types + 1, types + 1, "pair:cutsq");
    allocated = 1;
  }
  for (int a = 1; a <= types; a++)
    for (int b = a; b <= types; b++) setflag[a][b] = element_of_type[a] >= 0 && element_of_type[b] >= 0;
  keep_bonded_pairs();    // LAMMPS would warn of missing pairs before it calls `init_style`.
}

void PairSymmForce::init_style()
{
  if (!force->newton_pair) error->all(FLERR, "Pair style symmforce needs `newton on`");
  if (model->smearing > 0) {
    if (!atom->q_flag || !force->kspace)
      error->all(FLERR, "This model has charges, so it needs `atom_style charge` and `kspace_style pppm 1e-5`");
    if (std::count(element_of_type.begin(), element_of_type.end(), -1) > 1)
      error->all(FLERR, "This model has charges, so it must take all atom types");
  }
  if (model->smearing > 0) restore_charges();
  keep_bonded_pairs();
  neighbor->add_request(this, NeighConst::REQ_FULL);
}

// The model needs the atoms that a data file calls bonded too. Other styles still give them next to no weight.
void PairSymmForce::keep_bonded_pairs()
{
  for (int apart = 1; apart <= 3 && atom->molecular != Atom::ATOMIC; apart++)
    if (force->special_lj[apart] == 0 && force->special_coul[apart] == 0) force->special_coul[apart] = LEAST_WEIGHT;
}

double PairSymmForce::init_one(int a, int b)
{
  if (!setflag[a][b]) error->all(FLERR, "Pair style symmforce has no element for atom type {} or {}", a, b);
  return cutoff;
}

void PairSymmForce::compute(int eflag, int vflag)
{
  ev_init(eflag, vflag);
  const int sites = atom->nlocal + atom->nghost;
  element.resize(sites);
  for (int i = 0; i < sites; i++) element[i] = element_of_type[atom->type[i]];
  const bool wants_uncertainty = has_trigger ? uncertainty_flag : !uncertainty.empty();
  if (wants_uncertainty) uncertainty.assign(atom->nmax + 1, 0.0);

  // `fix gcmc` tries a deletion by taking the atom out of every group. Its own energy must go with it.
  centers.clear();
  std::copy_if(list->ilist, list->ilist + list->inum, std::back_inserter(centers),
               [this](int i) { return atom->mask[i] & GROUP_ALL; });

  symmforce_system system = {sites, (int) centers.size(), centers.data(), sites ? atom->x[0] : nullptr, element.data(),
                             list->numneigh, list->firstneigh, this};
  system.share = [](void *context, char *rows, size_t stride, size_t bytes) {
    auto *self = static_cast<PairSymmForce *>(context);
    self->shared_rows = rows;
    self->shared_stride = stride;
    self->shared_bytes = bytes;
    self->comm->forward_comm(self);
  };
  system.sum = [](void *context, double *values, int count) {
    MPI_Allreduce(MPI_IN_PLACE, values, count, MPI_DOUBLE, MPI_SUM, static_cast<PairSymmForce *>(context)->world);
  };
  system.potentials = [](void *context, const double *charges, double *potentials) {
    static_cast<PairSymmForce *>(context)->write_potentials(charges, potentials);
  };

  // Where LAMMPS cannot take the virial from the forces, it is the sum of the atoms' own.
  std::vector<double> virials(vflag_global || vflag_atom ? 6 * (size_t) sites : 0);
  double nothing;    // An empty rank has no arrays, and must still ask for what the others do.
  symmforce_results results = {0.0, sites ? atom->f[0] : nullptr};
  results.energies = eflag_atom ? eatom : nullptr;
  results.virials = virials.empty() ? nullptr : virials.data();
  results.heat_virials = !cvflag_atom ? nullptr : sites ? cvatom[0] : &nothing;
  results.uncertainty = wants_uncertainty ? uncertainty.data() : nullptr;
  if (const char *failure = library_compute(workspace, &system, &results))
    error->one(FLERR, "Pair style symmforce: {}", failure);

  if (eflag_global) eng_vdwl += results.energy;
  for (size_t k = 0; k < virials.size(); k++) {
    if (vflag_global) virial[k % 6] += virials[k];
    if (vflag_atom) vatom[k / 6][k % 6] += virials[k];
  }
  if (vflag_fdotr) virial_fdotr_compute();
}

int PairSymmForce::pack_forward_comm(int count, int *sites, double *buffer, int, int *)
{
  const size_t width = doubles_in(shared_bytes);
  for (int k = 0; k < count; k++) memcpy(buffer + k * width, shared_rows + sites[k] * shared_stride, shared_bytes);
  return count * width;
}

void PairSymmForce::unpack_forward_comm(int count, int first, double *buffer)
{
  const size_t width = doubles_in(shared_bytes);
  for (int k = 0; k < count; k++) memcpy(shared_rows + (first + k) * shared_stride, buffer + k * width, shared_bytes);
}

// The reciprocal part of an Ewald sum is our sum over smeared charges, if its splitting matches the smearing. The
// solver sizes its mesh by the charges, so it is shown some before the model has found any.
void PairSymmForce::prepare_kspace()
{
  std::string name = "gewald", value = fmt::format("{:.17g}", 1 / (std::sqrt(2.0) * model->smearing));
  char *words[] = {&name[0], &value[0]};
  force->kspace->modify_params(2, words);
  saved_charges.assign(atom->q, atom->q + atom->nlocal);
  double total = 0;
  for (int i = 0; i < atom->nlocal; i++) total += atom->q[i] = atom->tag[i] % 2 ? 1 : -1;
  MPI_Allreduce(MPI_IN_PLACE, &total, 1, MPI_DOUBLE, MPI_SUM, world);
  for (int i = 0; i < atom->nlocal; i++) atom->q[i] -= total / atom->natoms;
}

// The solver has started by now, so the earlier charges come back. A fix that swaps atoms wants all of a type to
// have the same charge as it starts, so it is shown none. The first step finds them again.
void PairSymmForce::restore_charges()
{
  if (!modify->get_fix_by_style("/swap").empty())
    std::fill_n(atom->q, atom->nlocal, 0.0);
  else
    std::copy(saved_charges.begin(), saved_charges.end(), atom->q);
  saved_charges.clear();
}

// LAMMPS runs the solver after the pair style, and adds its energy, forces and virial then. This earlier run only
// gives the potentials, as twice each atom's energy over its charge.
void PairSymmForce::write_potentials(const double *charges, double *potentials)
{
  const int own = atom->nlocal;
  KSpace *solver = force->kspace;
  for (int i : centers) atom->q[i] = std::fabs(charges[i]) < LEAST_CHARGE ? LEAST_CHARGE : charges[i];
  if (own) saved_forces.assign(atom->f[0], atom->f[0] + 3 * (size_t) own);
  solver->qsum_qsq(0);
  // Within a run, whatever changes the box fits the mesh to it. At a start, as in each frame of `rerun`, LAMMPS
  // would do so only after this call.
  if (update->setupflag) solver->setup();
  solver->compute(ENERGY_ATOM, 0);
  for (int i : centers) potentials[i] = 2 * solver->eatom[i] / atom->q[i];
  if (own) std::copy(saved_forces.begin(), saved_forces.end(), atom->f[0]);
}

void *PairSymmForce::extract(const char *name, int &dimensions)
{
  dimensions = 0;
  if (strcmp(name, "uncertainty_flag") == 0) {
    has_trigger = true;
    return &uncertainty_flag;
  }
  if (strcmp(name, "cut_coul") == 0 && model->smearing > 0) {    // A solver asks for this as it starts.
    if (force->kspace && atom->q_flag) prepare_kspace();
    return &cutoff;
  }
  return nullptr;
}

void *PairSymmForce::extract_peratom(const char *name, int &columns)
{
  columns = 0;
  if (strcmp(name, "uncertainty") != 0) return nullptr;
  uncertainty.resize(atom->nmax + 1);
  return uncertainty.data();
}

#ifdef SYMMFORCE_PLUGIN
// The fields of LAMMPS's lammpsplugin_t, whose header not every installation has.
struct Plugin {
  const char *version, *style, *name, *info, *author;
  void *(*creator)(void *);
  void *handle;
};

extern "C" void lammpsplugin_init(void *lmp, void *handle, void *registration)
{
  Plugin plugin = {static_cast<LAMMPS *>(lmp)->version, "pair", "symmforce", "SymmForce models", "SymmForce"};
  plugin.creator = [](void *lmp) -> void * { return new PairSymmForce(static_cast<LAMMPS *>(lmp)); };
  plugin.handle = handle;
  reinterpret_cast<void (*)(Plugin *, void *)>(registration)(&plugin, lmp);
}
#endif
