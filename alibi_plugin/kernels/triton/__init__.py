"""The GPU kernels. Triton itself is imported only when one first runs."""
