"""The fairseq adapter: flags, architectures and the criterion. Importing this registers them with fairseq."""

from alibi_plugin.models import criterion, model  # noqa: F401
