"""All C++ and Triton code, and the torch operators that run it: attention, and the output layer's loss."""
