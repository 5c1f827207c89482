// pair_style symmforce: a model that `symmforce export` has written as a shared library. MIT licence.

#ifdef PAIR_CLASS
// clang-format off
PairStyle(symmforce,PairSymmForce);
// clang-format on
#else

#ifndef LMP_PAIR_SYMMFORCE_H
#define LMP_PAIR_SYMMFORCE_H

#include "pair.h"

#include <vector>

#include "symmforce.h"

namespace LAMMPS_NS {

class PairSymmForce : public Pair {
 public:
  PairSymmForce(class LAMMPS *);
  ~PairSymmForce() override;
  void settings(int, char **) override;
  void coeff(int, char **) override;
  void init_style() override;
  double init_one(int, int) override;
  void compute(int, int) override;
  int pack_forward_comm(int, int *, double *, int, int *) override;
  void unpack_forward_comm(int, int, double *) override;
  void *extract(const char *, int &) override;
  void *extract_peratom(const char *, int &) override;

 private:
  void *library = nullptr;
  const symmforce_model *model = nullptr;
  symmforce_workspace *workspace = nullptr;
  decltype(&symmforce_compute) library_compute = nullptr;
  decltype(&symmforce_destroy) library_destroy = nullptr;

  std::vector<int> element_of_type, element, centers;
  std::vector<double> uncertainty, saved_forces, saved_charges;
  int uncertainty_flag = 0;    // `fix pair` sets it on the steps that need the uncertainty, if it has a trigger
  bool has_trigger = false;
  double cutoff = 0;

  char *shared_rows = nullptr;    // what a forward communication sends
  size_t shared_stride = 0, shared_bytes = 0;

  void unload();
  void *function(const char *);
  void keep_bonded_pairs();
  void prepare_kspace();
  void restore_charges();
  void write_potentials(const double *, double *);
};

}    // namespace LAMMPS_NS

#endif
#endif
