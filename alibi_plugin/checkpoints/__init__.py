"""Checkpoints: reading them safely, the vocabulary that they record, and the network that they hold."""
