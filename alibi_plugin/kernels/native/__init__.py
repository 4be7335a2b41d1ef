"""The CPU kernels, in C++."""
