"""The GPU kernels. Import them as `symmforce.triton_kernels`: the top-level name belongs to another project."""
