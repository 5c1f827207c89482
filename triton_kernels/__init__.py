"""The GPU kernels. Import them as `symmforce.triton_kernels`: another project has the top-level name."""
