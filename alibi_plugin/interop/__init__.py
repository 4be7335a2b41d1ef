"""Moving models in and out: exports, conversions, retrofits, and lm-evaluation-harness."""
