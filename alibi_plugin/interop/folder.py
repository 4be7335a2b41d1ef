"""A model's folder for `transformers`: weights, settings, tokenizer and model card."""

import importlib
import json
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import import_extra
from alibi_plugin.interop.baselines import Repository
from alibi_plugin.interop.checking import SCORED, Answer, MissingTool
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer, tokenizer_settings
from alibi_plugin.options import VERSION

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
{notes}"""


def write_folder(
    folder: Path, checkpoint: Checkpoint, weights: dict[str, Tensor], settings: dict[str, Any], notes: list[str]
) -> None:
    config, codec = checkpoint.config, checkpoint.codec
    tokenizer = fast_tokenizer(codec, config.start_token)
    roles = tokenizer_settings(codec, tokenizer)
    end = roles["eos_token"] and tokenizer.token_to_id(roles["eos_token"])
    ids = {
        "bos_token_id": config.start_token,
        "eos_token_id": end,
        "pad_token_id": tokenizer.token_to_id(roles["pad_token"]),
    }
    never = [token for token in config.unwritten_ids if token != end]
    folder.mkdir()
    _write_json(folder / "config.json", settings | ids | {"vocab_size": config.vocabulary, "dtype": "float32"})
    _write_json(folder / "generation_config.json", ids | {"suppress_tokens": never})
    _write_json(folder / "tokenizer_config.json", roles)
    (folder / "tokenizer.json").write_bytes(tokenizer.to_str().encode())
    _write_weights(folder / "model.safetensors", weights)
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # the library makes it private
    (folder / "README.md").write_bytes(_card(folder.name, checkpoint, weights, "auto_map" in settings, notes).encode())


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=1) + "\n")


def _write_weights(path: Path, weights: dict[str, Tensor]) -> None:
    save_file = import_extra("safetensors.torch", "transformers").save_file
    from safetensors import SafetensorError

    try:
        save_file({name: each.detach().contiguous().clone() for name, each in weights.items()}, path, {"format": "pt"})
    except SafetensorError as error:  # its name for a failed write
        raise OSError(error) from None


def _card(name: str, checkpoint: Checkpoint, weights: dict[str, Tensor], has_code: bool, notes: list[str]) -> str:
    tokenizer = checkpoint.codec.tokenizer
    if tokenizer.pretokenized:
        notes = [
            *notes,
            "Its tokens are whole words. Give it text that is already tokenized, as its training text was.",
        ]
    if checkpoint.config.document_mask:
        notes = [*notes, "The tokenizer drops blank lines, since the model would see nothing before one."]
    return _CARD.format(
        name=name,
        variant=checkpoint.labels["variant"],
        parameters=sum(each.numel() for each in weights.values() if each.is_floating_point()),
        config=checkpoint.config,
        version=VERSION,
        sha256=checkpoint.sha256,
        trust=", trust_remote_code=True" * has_code,
        notes="".join(f"- {note}\n" for note in notes),
    )


def check_transformers_is_there() -> None:
    try:
        importlib.import_module("transformers")
    except ImportError:
        raise MissingTool("transformers is not installed; the extra `transformers` has it") from None


@torch.inference_mode()
def answer_of(model: Any, folder: Path, text: str) -> Answer:
    ids = Repository(folder).load("PreTrainedTokenizerFast")(text).input_ids
    earlier, cache = ids[:-SCORED], dict[str, Any]()
    for first in range(0, len(earlier), _TOKENS_AT_ONCE):
        output = model(
            torch.tensor([earlier[first : first + _TOKENS_AT_ONCE]]), logits_to_keep=1, use_cache=True, **cache
        )
        cache = {name: value for name, value in output.items() if name != "logits"}  # releases differ in its name
    return Answer(ids, model(torch.tensor([ids[-SCORED:]]), **cache).logits[0])
