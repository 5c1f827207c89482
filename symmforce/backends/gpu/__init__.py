"""The GPU back end. Its kernels are in `symmforce.triton_kernels`."""
