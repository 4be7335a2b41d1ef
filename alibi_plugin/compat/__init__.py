"""One small patch for each fault of fairseq 0.12. docs/fairseq.md lists them, and `training/` applies them."""

import fairseq  # noqa: F401  # first, so that the plugin registers before any module here is half imported
