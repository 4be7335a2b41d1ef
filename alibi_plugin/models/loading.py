"""Builds our model from a checkpoint: the plugin's own, stock `transformer_lm`'s, or the ALiBi authors'."""

import logging
from argparse import Namespace
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any

import torch
from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_NAME_REGISTRY

from alibi_plugin import checkpoint_file
from alibi_plugin.checkpoint_file import State
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import written_aside
from alibi_plugin.models.architectures import ARCHITECTURES, BASE_NAME
from alibi_plugin.models.config import AlibiConfig
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.positions import position_class
from alibi_plugin.vocabulary import Vocabulary

logger = logging.getLogger(__name__)

# Accepted by stock fairseq without any effect on the weights or the result.
_IDLE_IN_STOCK = ("scale_attn", "scale_fc", "scale_heads", "scale_resids", "decoder_xformers_att_config")


@dataclass(frozen=True)
class Checkpoint:
    """A checked checkpoint whose weights are still on disk."""

    path: Path
    state: State
    config: AlibiConfig
    vocabulary: Vocabulary

    @classmethod
    def open(cls, path: Path, position: str | None = None, vocabulary: Vocabulary | None = None) -> "Checkpoint":
        """`position` says what a checkpoint with a stock architecture is. `vocabulary` is the data's."""
        state = checkpoint_file.read_checkpoint(path)
        config = _config(state, path, position)
        trained = checkpoint_file.trained_vocabulary(state, path) or vocabulary
        if trained is None:
            raise UserError(f"{path} records no dictionary; put its dict.txt beside it, or give the data folder")
        checkpoint_file.check_vocabulary(state, path, vocabulary or trained)
        if vocabulary is not None:  # which may know the tokenizer where the checkpoint doesn't
            trained = Vocabulary(vocabulary.files | trained.files, trained.origin)
        return cls(path, state, config, trained)

    def build(self, **changes: Any) -> AlibiLanguageModel:
        """The model in evaluation mode, on the CPU in float32."""
        inference = {"checkpoint_activations": False, "offload_activations": False}
        config = Namespace(**vars(self.config) | inference | changes)
        with torch.random.fork_rng(devices=[]):  # initial weights are overwritten, so they shouldn't use up seeds
            model = AlibiLanguageModel.from_config(config, self.vocabulary.dictionary, self.vocabulary.dictionary)
        try:
            model.load_state_dict(dict(self.state["model"]))
        except RuntimeError as error:
            cause = first_line(RuntimeError(str(error).partition("\n")[2] or error))[:200]
            raise UserError(f"{self.path} does not fit --position {config.position} ({cause})") from None
        model.decoder.make_generation_fast_()
        return model.eval()

    def save_for_plugin(self, destination: Path) -> None:
        """Writes it with our architecture and its vocabulary, for the stock commands and for fine-tuning."""
        if self.state.get("args") is not None:
            raise UserError(f"{self.path} is older than fairseq's config format; resave it with fairseq-train")
        model = asdict(self.config) | {"_name": BASE_NAME}
        converted = self.state | {
            "cfg": dict(self.state["cfg"]) | {"model": model},
            "model": self.build().state_dict(),
            "task_state": checkpoint_file.make_record(self.vocabulary),
        }
        with written_aside(destination) as aside:
            torch.save(converted, aside)


def _config(state: State, path: Path, position: str | None) -> AlibiConfig:
    model, task = (checkpoint_file.settings(state, section) for section in ("model", "task"))
    name = model.get("_name")
    if position is not None:
        position_class(position)
    if name in ARCHITECTURES:
        if position not in (None, model["position"]):
            raise UserError(f"{path} was trained with --position {model['position']}; drop --position {position}")
    elif ARCH_MODEL_NAME_REGISTRY.get(name) == "transformer_lm":
        model = _from_stock(model, _stock_position(state, path, position))
    else:
        raise UserError(f"{path} holds a {name} model; only transformer_lm and {BASE_NAME} can be used")
    if task.get("output_dictionary_size", -1) >= 0:
        raise UserError(f"{path} was trained with --output-dictionary-size; score it with fairseq-eval-lm")
    known = {each.name for each in fields(AlibiConfig)} - {"_name"}
    shared = {key: task.get(key) for key in ("tokens_per_sample", "add_bos_token", "max_target_positions")}
    given = {key: value for key, value in model.items() if key in known and not str(value).startswith("${")}
    values: dict[str, Any] = shared | {"tpu": False} | given
    return AlibiConfig(**values)


def _stock_position(state: State, path: Path, position: str | None) -> str:
    if checkpoint_file.is_from_authors_fork(state):
        if position is None:
            raise UserError(
                f"{path} comes from the ALiBi authors' code, which does not record the position method; "
                "pass --position alibi (or sinusoidal for their baseline)"
            )
        return position
    recorded = checkpoint_file.stock_position(checkpoint_file.settings(state, "model"))
    if position not in (None, recorded):
        logger.warning("%s was saved as a %s model, and is read as %s", path, recorded, position)
    return position or recorded


def _from_stock(model: dict[str, Any], position: str) -> dict[str, Any]:
    stock = Namespace(**{key: value for key, value in model.items() if value is not None})
    ARCH_CONFIG_REGISTRY[stock._name](stock)  # as fairseq does when it loads one
    values = {key: value for key, value in vars(stock).items() if key not in _IDLE_IN_STOCK}
    if not position_class(position).learns_embeddings:
        values["max_target_positions"] = None
    return values | {
        "position": position,
        "post_norm": not values.get("decoder_normalize_before"),
        "decoder_learned_pos": False,
        "no_token_positional_embeddings": False,
        "add_bos_token": bool(values.get("add_bos_token")),
    }
