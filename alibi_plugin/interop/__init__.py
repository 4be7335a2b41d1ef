"""Moving models in and out: exports, BLOOM and MPT imports, and lm-evaluation-harness."""
