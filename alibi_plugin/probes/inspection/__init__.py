"""What a trained language model attends to."""

MAX_INSPECTED = 4096  # tokens in a window, since attention is measured on full matrices
