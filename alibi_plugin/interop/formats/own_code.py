"""Any of our models for `transformers`, with this package's own network in one file beside the weights."""

import importlib.util
import sys
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.checkpoints.pretrained import quiet_transformers
from alibi_plugin.interop.checking import Answer
from alibi_plugin.interop.flattening import Name, flattened
from alibi_plugin.interop.folder import answer_of, check_transformers_is_there, write_folder
from alibi_plugin.interop.stand_ins import REPLACED
from alibi_plugin.network import Transformer
from alibi_plugin.output.files import write_bytes
from alibi_plugin.positions import position_class

TOOL = "transformers"
NORMALISES_TEXT = True
APPROXIMATED: set[str] = set()

_MODULE = "modeling_alibi"
_CLASSES = {"AutoModelForCausalLM": "AlibiForCausalLM", "AutoConfig": "AlibiConfig"}
_HEADER = '"""The network of alibi-plugin {} (MIT licence), joined into one file. It needs torch and transformers."""'


def obstacle(checkpoint: Checkpoint) -> None:
    return None


def write(checkpoint: Checkpoint, network: Transformer, folder: Path) -> None:
    config, limit = network.config, network.embed_positions.max_length
    settings = {
        "model_type": "alibi_lm",
        "architectures": [_CLASSES["AutoModelForCausalLM"]],
        "auto_map": {auto: f"{_MODULE}.{name}" for auto, name in _CLASSES.items()},
        "num_hidden_layers": config.decoder_layers,
        "num_attention_heads": config.heads,
        "hidden_size": config.width,
        "tie_word_embeddings": config.share_decoder_input_output_embed or config.tie_adaptive_weights,
        "network": asdict(config),
    } | ({"max_position_embeddings": limit} if limit else {})
    repeated = dict(network.named_parameters(remove_duplicate=False)).keys() - dict(network.named_parameters()).keys()
    weights = {f"decoder.{name}": each for name, each in network.state_dict().items() if name not in repeated}
    write_bytes(folder / f"{_MODULE}.py", source(config.position).encode())
    notes = [f"`{_MODULE}.py` needs only torch and transformers. Its memory grows linearly with the length."]
    write_folder(folder, checkpoint, weights, settings, notes)


def source(position: str) -> str:
    method = position_class(position)
    roots = [Name("alibi_plugin.interop.modeling", name) for name in _CLASSES.values()]
    roots += [Name("alibi_plugin.positions", "POSITIONS"), Name(method.__module__, method.__qualname__)]
    text, (*_, registry, method_name) = flattened(roots, REPLACED)
    return f"{_HEADER.format(version('alibi-plugin'))}\n\n{text}\n\n{registry}[{position!r}] = {method_name}\n"


def answer(folder: Path, text: str) -> Answer:
    """The file is imported directly, since the Auto classes would keep a copy of it in the user's cache."""
    check_transformers_is_there()
    spec = importlib.util.spec_from_file_location(_MODULE, folder / f"{_MODULE}.py")
    assert spec is not None and spec.loader is not None
    module = sys.modules[_MODULE] = importlib.util.module_from_spec(spec)
    wrote_bytecode, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        with quiet_transformers():
            spec.loader.exec_module(module)
            return answer_of(module.AlibiForCausalLM.from_pretrained(folder), folder, text)
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        del sys.modules[_MODULE]
