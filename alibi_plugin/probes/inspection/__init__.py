"""What a trained language model attends to."""
