"""Any of our models for `transformers`, with this package's own network beside the weights."""

import importlib
import re
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from types import ModuleType

from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError
from alibi_plugin.interop.baselines import quiet_transformers
from alibi_plugin.interop.checking import Answer
from alibi_plugin.interop.flattening import flattened, source_of
from alibi_plugin.interop.folder import answer_of, check_transformers_is_there, write_folder
from alibi_plugin.network import Transformer
from alibi_plugin.positions import position_class

TOOL = "transformers"
NORMALISES_TEXT = True
APPROXIMATED: set[str] = set()

_MODELING, _FILE, _PACKAGE = "alibi_plugin.interop.modeling", "modeling_alibi", "_alibi_export"
_CLASSES = {"AutoModelForCausalLM": "AlibiForCausalLM", "AutoModel": "AlibiModel", "AutoConfig": "AlibiConfig"}
_HEADER = "# From alibi-plugin {} (MIT licence).\n"
_REGISTRATION = """

from alibi_plugin.positions import POSITIONS
from {method.__module__} import {method.__name__} as _Method

POSITIONS[{position!r}] = _Method
"""
_FILES = "\nif False:  # early releases of transformers 5 fetch only the files that this one names\n"


def obstacle(checkpoint: Checkpoint) -> None:
    return None


def write(checkpoint: Checkpoint, network: Transformer, folder: Path) -> None:
    config, limit = network.config, network.embed_positions.max_length
    settings = {
        "model_type": "alibi_lm",
        "architectures": [_CLASSES["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{_FILE}.{name}" for auto, name in _CLASSES.items()},
        "num_hidden_layers": config.decoder_layers,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.key_heads,
        "hidden_size": config.width,
        "intermediate_size": config.decoder_ffn_embed_dim,
        "attention_dropout": config.attention_dropout,
        "tie_word_embeddings": config.share_decoder_input_output_embed or config.tie_adaptive_weights,
        "network": asdict(config) | {"tie_adaptive_proj": False},
    } | ({"max_position_embeddings": limit} if limit else {})
    files = _sources(config.position)
    notes = ["Its code runs on torch and transformers, without alibi-plugin. Memory grows linearly with the length."]
    write_folder(folder, checkpoint, _weights(network), settings, notes)
    for name, text in files.items():
        (folder / f"{name}.py").write_bytes(text.encode())


def _weights(network: Transformer) -> dict[str, Tensor]:
    repeated = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    weights = {name: each for name, each in network.state_dict().items() if name not in repeated}
    # Tied projections get copies, or merging LoRA into an input's would change the output's too.
    projections = filter(re.compile(r"adaptive_softmax\.tail\.\d+\.0\.weight").fullmatch, repeated)
    weights |= {name: network.get_parameter(name).T for name in projections}
    names = {"output_projection.weight": "lm_head.weight"}
    return {names.get(name, f"model.decoder.{name}"): each for name, each in weights.items()}


def _sources(position: str) -> dict[str, str]:
    method = position_class(position)
    if method.__qualname__ != method.__name__:
        raise UserError(f"an export can't import {method.__qualname__}; define that class at the top level of its file")
    text = source_of(_MODELING) + _REGISTRATION.format(method=method, position=position)
    text, files = flattened(_MODELING, text, {"alibi_plugin", method.__module__.partition(".")[0]})
    named = "".join(f"    from .{name} import __doc__\n" for name in sorted(files))
    return files | {_FILE: _HEADER.format(version("alibi-plugin")) + text + _FILES + named}


def answer(folder: Path, text: str) -> Answer:
    """The folder is imported directly, since the Auto classes would keep a copy of its code in the user's cache."""
    check_transformers_is_there()
    package = sys.modules[_PACKAGE] = ModuleType(_PACKAGE)
    package.__path__ = [str(folder)]
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with quiet_transformers():
            modeling = importlib.import_module(f"{_PACKAGE}.{_FILE}")
            return answer_of(modeling.AlibiForCausalLM.from_pretrained(folder), folder, text)
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        for name in [name for name in sys.modules if name.partition(".")[0] == _PACKAGE]:
            del sys.modules[name]
