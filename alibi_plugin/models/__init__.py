"""The fairseq adapter: flags, architectures and the criterion. Importing this registers them with fairseq."""

import fairseq  # noqa: F401  # first, so that the plugin registers before any module here is half imported
