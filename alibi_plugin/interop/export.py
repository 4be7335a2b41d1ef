"""Writes a checkpoint in another tool's format. It takes its name only after that tool has agreed with it."""

from functools import partial
from pathlib import Path
from typing import Any

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError
from alibi_plugin.files import built_aside
from alibi_plugin.interop.checking import GELU_TOLERANCE, TOLERANCE, compared, own_ids, sample_text
from alibi_plugin.interop.formats import bloom, gguf
from alibi_plugin.interop.formats import custom_code as custom_code
from alibi_plugin.options import DEFAULT_BACKEND

_FORMATS: dict[str, Any] = {"transformers": custom_code, "bloom": bloom, "gguf": gguf}


def export(checkpoint: Checkpoint, format: str, destination: Path) -> str:
    """Returns a line on what the check found."""
    module, codec, config = _FORMATS[format], checkpoint.codec, checkpoint.config
    if obstacle := module.obstacle(checkpoint):
        raise UserError(f"the {format} format can't hold a model with {obstacle}; use --format transformers")
    network = checkpoint.network(attention_backend=DEFAULT_BACKEND)
    text = sample_text(network, codec, as_written=not module.NORMALISES_TEXT)
    ids = own_ids(network, codec, text)
    tolerance = GELU_TOLERANCE if config.activation_fn in module.APPROXIMATED else TOLERANCE
    with built_aside(destination) as aside:
        module.write(checkpoint, network, aside)
        return compared(network, ids, module.TOOL, partial(module.answer, aside, text), tolerance)
