"""A model's folder for `transformers`: weights, settings, tokenizer and model card."""

import importlib
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.checkpoints.pretrained import Repository
from alibi_plugin.errors import import_extra
from alibi_plugin.interop.checking import SCORED, Answer, MissingTool
from alibi_plugin.interop.fast_tokenizer import fast_tokenizer, tokenizer_settings
from alibi_plugin.options import BOS, PAD
from alibi_plugin.output.files import write_bytes, write_json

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
- No token ends generation, so set `max_new_tokens`.
{notes}"""


def write_folder(
    folder: Path, checkpoint: Checkpoint, weights: dict[str, Tensor], settings: dict[str, Any], notes: list[str]
) -> None:
    config, codec = checkpoint.config, checkpoint.codec
    save_file = import_extra("safetensors.torch", "transformers").save_file
    tokenizer = fast_tokenizer(codec, config.start_token)
    ids = {"bos_token_id": config.start_token, "eos_token_id": None, "pad_token_id": PAD}
    write_json(folder / "config.json", settings | ids | {"vocab_size": config.vocabulary, "dtype": "float32"})
    write_json(folder / "generation_config.json", ids | {"suppress_tokens": [BOS, PAD, *config.fillers]})
    write_json(folder / "tokenizer_config.json", tokenizer_settings(codec, tokenizer))
    write_bytes(folder / "tokenizer.json", tokenizer.to_str().encode())
    stored = {name: each.detach().contiguous().clone() for name, each in weights.items()}
    save_file(stored, folder / "model.safetensors", {"format": "pt"})
    (folder / "model.safetensors").chmod((folder / "config.json").stat().st_mode)  # the library makes it private
    write_bytes(folder / "README.md", _card(folder.name, checkpoint, stored, "auto_map" in settings, notes).encode())


def _card(name: str, checkpoint: Checkpoint, weights: dict[str, Tensor], has_code: bool, notes: list[str]) -> str:
    tokenizer = checkpoint.codec.tokenizer
    if tokenizer.pretokenized or tokenizer.name == "moses":
        notes = [
            *notes,
            "Its tokens are whole words. Give it text that is already tokenized, as its training text was.",
        ]
    if checkpoint.config.document_mask:
        notes = [*notes, "A blank line ends a document, and the model sees nothing before it."]
    return _CARD.format(
        name=name,
        variant=checkpoint.labels["variant"],
        parameters=sum(each.numel() for each in weights.values() if each.is_floating_point()),
        config=checkpoint.config,
        version=version("alibi-plugin"),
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
    return Answer(ids, model(torch.tensor([ids]), logits_to_keep=SCORED, use_cache=False).logits[0])
