"""The demo and `compare`: series of real `fairseq-train` and `alibi-lm` commands."""
