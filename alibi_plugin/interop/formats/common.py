"""What several formats write: the weights of a plain ALiBi model, and a folder for `transformers`."""

import logging
import re
from itertools import product
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import import_extra
from alibi_plugin.files import write_json
from alibi_plugin.interop.baselines import Repository
from alibi_plugin.interop.export import SCORED, ToolOutput, cannot_hold
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer, tokenizer_settings
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.options import VERSION

logger = logging.getLogger(__name__)

GELUS = ("gelu", "gelu_fast", "gelu_accurate")

_RELU_FACTOR = 2.0**12  # leaves about 1e-5 in a logit
_LAYER_NUMBER = re.compile(r"(?<=\.)\d+(?=\.)")
_TOKENS_AT_ONCE = 128  # BLOOM holds all their scores
_CARD = """---
library_name: transformers
pipeline_tag: text-generation
tags: [alibi-plugin]
---

# A causal language model with `{variant}` positions

It has {parameters:,} parameters in {config.decoder_layers} layers of width {config.width}, and was trained on inputs of
{config.tokens_per_sample:,} tokens. alibi-plugin {version} exported it from the checkpoint with the SHA-256 `{sha256}`.

```python
from transformers import pipeline

generate = pipeline("text-generation", {name!r}{trust})
print(generate("It was", max_new_tokens=30)[0]["generated_text"])
```

- The tokenizer puts token {config.start_token} before each text, as in training. Give lm-evaluation-harness
  `prefix_token_id={config.start_token}` and a `max_length`, and for perplexity tasks also `add_bos_token=False`.
- Only a model that has been trained to write its EOS stops by itself, so set `max_new_tokens`.
"""


def gelu_factor(config: NetworkConfig) -> float:
    """The c for which GELU(c·x) / c is the model's activation. As c grows, that tends to ReLU(x)."""
    if config.activation_fn not in ("relu", *GELUS):
        raise cannot_hold(f"--activation-fn {config.activation_fn}")
    return _RELU_FACTOR if config.activation_fn == "relu" else 1.0


@torch.no_grad()
def gelu_model_weights(network: Transformer) -> dict[str, Tensor]:
    """Under our names, for a tool that has GELU, two (V, C) tables, and keys and values for each head.

    A layer's `qkv` has a (3, H, D, C) weight and a (3, H, D) bias. `fc1` is multiplied by `gelu_factor`, and the format
    must divide the activations by that.
    """
    config = network.config
    if config.activation_fn == "gelu":
        logger.warning("this format has only GELU's tanh form, which is up to 5e-4 from the exact one")
    weights = {name: x for name, x in network.state_dict().items() if name.startswith(("layers.", "layer_norm."))}
    for index, kind in product(range(config.decoder_layers), ("weight", "bias")):
        qkv = (weights.pop(f"layers.{index}.self_attn.{role}_proj.{kind}") for role in "qkv")
        by_head = (x.unflatten(0, (-1, config.width // config.heads)) for x in qkv)
        ungrouped = [x.repeat_interleave(config.heads // len(x), dim=0) for x in by_head]
        weights[f"layers.{index}.self_attn.qkv.{kind}"] = torch.stack(ungrouped)
        weights[f"layers.{index}.fc1.{kind}"] = weights[f"layers.{index}.fc1.{kind}"] * gelu_factor(config)
    tokens = torch.arange(config.vocabulary)[None]
    inputs = network.embed(tokens, torch.zeros_like(tokens))[0]
    outputs = network.output_projection.weight.detach()
    if network.project_out_dim is not None:
        outputs = outputs @ network.project_out_dim.weight
    return {"embed_tokens.weight": inputs, "output_projection.weight": outputs} | weights


def renamed(weights: dict[str, Tensor], names: dict[str, str]) -> dict[str, Tensor]:
    """`names` has each module's new name, with {} for the number of a layer."""

    def new_name(name: str) -> str:
        module, kind = _LAYER_NUMBER.sub("{}", name).rsplit(".", 1)
        return f"{names[module]}.{kind}".format(*_LAYER_NUMBER.findall(name))

    return {new_name(name): weight for name, weight in weights.items()}


def write_folder(
    folder: Path, checkpoint: Checkpoint, weights: dict[str, Tensor], settings: dict[str, Any], notes: list[str]
) -> None:
    """`settings` are for config.json, and `notes` for the model card."""
    config = checkpoint.config
    tokenizer = fast_tokenizer(checkpoint.codec, config.start_token)
    roles = tokenizer_settings(checkpoint.codec, tokenizer)
    ids = {f"{role}_id": roles[role] and tokenizer.token_to_id(roles[role]) for role in ("eos_token", "pad_token")}
    ids["bos_token_id"] = config.start_token
    suppressed = [token for token in config.unwritten_ids if token != ids["eos_token_id"]]
    ends = [*dict.fromkeys(checkpoint.codec.stop_ids)]
    several_ends = {"eos_token_id": ends} if len(ends) > 1 else {}
    folder.mkdir()
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    (folder / "README.md").write_bytes(_card(folder.name, checkpoint, weights, "auto_map" in settings, notes).encode())
    _write_weights(folder / "model.safetensors", weights)
    write_json(folder / "config.json", settings | ids | {"vocab_size": config.vocabulary, "dtype": "float32"})
    write_json(folder / "generation_config.json", ids | {"suppress_tokens": suppressed} | several_ends)
    write_json(folder / "tokenizer_config.json", roles)


def _write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    save_file = import_extra("safetensors.torch", "transformers").save_file
    from safetensors import SafetensorError

    try:
        save_file({name: each.detach().contiguous().clone() for name, each in weights.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # its name for a failed write
        raise OSError(error) from None
    path.chmod(path.with_name("README.md").stat().st_mode)  # the library makes it private


def _card(name: str, checkpoint: Checkpoint, weights: dict[str, Tensor], has_code: bool, notes: list[str]) -> str:
    card = _CARD.format(
        name=name,
        variant=checkpoint.labels["variant"],
        parameters=sum(each.numel() for each in weights.values() if each.is_floating_point()),
        config=checkpoint.config,
        version=VERSION,
        sha256=checkpoint.sha256,
        trust=", trust_remote_code=True" if has_code else "",
    )
    card += "".join(f"- {note}\n" for note in notes)
    if checkpoint.codec.tokenizer.pretokenized:
        card += "- Its tokens are whole words. Give it text that is already tokenized, as its training text was.\n"
    if checkpoint.config.document_mask:
        card += "- The tokenizer drops blank lines, since the model would see nothing before one.\n"
    return card


def run_in_transformers(model: Any, folder: Path, text: str) -> ToolOutput:
    ids = Repository(folder).load("PreTrainedTokenizerFast")(text).input_ids
    earlier = ids[:-SCORED]
    kv_cache: dict[str, Any] = {}
    for first in range(0, len(earlier), _TOKENS_AT_ONCE):
        tokens = torch.tensor([earlier[first : first + _TOKENS_AT_ONCE]])
        output = model(tokens, logits_to_keep=1, use_cache=True, **kv_cache)
        kv_cache = {name: value for name, value in output.items() if name != "logits"}  # releases differ in its name
    return ToolOutput(ids, model(torch.tensor([ids[-SCORED:]]), **kv_cache).logits[0])
