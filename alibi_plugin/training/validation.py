"""--valid-lengths, and what makes two validation losses comparable."""

import math
import re
from functools import cached_property
from typing import Any

import numpy as np
import torch

from alibi_plugin.checkpoints.checkpoint import network_with
from alibi_plugin.checkpoints.record import settings
from alibi_plugin.data.corpus import read_ids
from alibi_plugin.devices import Ranks
from alibi_plugin.errors import UserError, out_of_memory_advice
from alibi_plugin.evaluation.scoring import batch_tokens_for, window_losses
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.options import check_length
from alibi_plugin.training.epochs import longest_sample
from alibi_plugin.training.text import Text


def valid_lengths(cfg: Any) -> list[int]:
    typed = cfg.task.get("valid_lengths") or ""
    if not re.fullmatch(r"(\d+(, ?\d+)*)?", str(typed)):
        raise UserError(f"--valid-lengths {typed} is not a list of lengths; write it as in 512,3072")
    lengths = list(dict.fromkeys(map(int, re.findall(r"\d+", str(typed)))))
    for length in lengths:
        check_length(length, "each of --valid-lengths")
    return [] if cfg.dataset.disable_validation else lengths


def measure_of(cfg: Any, text: Text, is_released: bool = False) -> list[Any] | None:
    """Losses are compared only where this is equal. None for one that is comparable with no other."""
    task, batches, flags, criterion = (settings(cfg, each) for each in ("task", "dataset", "checkpoint", "criterion"))
    split = (batches.get("valid_subset") or "valid").split(",")[0]
    metric = flags.get("best_checkpoint_metric", "loss")
    longest = longest_sample(task, batches.get("max_tokens_valid"))
    # Earlier releases read one shard, counted <s>, left words out of the adaptive loss, and cut no line.
    was_other = len(text.valid.get(split, ())) != 1 or task.get("add_bos_token") or longest
    if is_released and (was_other or criterion.get("_name") == "adaptive_loss"):
        return None
    measure = [text.valid_sha256.get(split), metric, bool(flags.get("maximize_best_checkpoint_metric"))]
    if re.fullmatch(r"loss_\d+", metric):
        return measure
    samples = [task.get("tokens_per_sample"), str(task.get("sample_break_mode")), str(task.get("shorten_method"))]
    counting = [batches.get("max_valid_steps"), criterion.get("label_smoothing"), criterion.get("sentence_avg")]
    return [*measure, *samples, longest, *counting]


class LongValidation:
    """Scores the validation splits in windows of other lengths, with the code of `alibi-lm eval`."""

    def __init__(self, trainer: Any, text: Text, network: NetworkConfig | None) -> None:
        self.trainer = trainer
        self.text = text
        self.config = network
        self.lengths = valid_lengths(trainer.cfg)
        if self.lengths:
            self._check()

    def _check(self) -> None:
        task = self.trainer.cfg.task
        sharded = self.trainer.is_fsdp and self.trainer.cfg.distributed_training.use_sharded_state
        if self.config is None or task.add_bos_token or task.output_dictionary_size >= 0 or sharded:
            raise UserError(
                "--valid-lengths needs a transformer_lm without --add-bos-token, --output-dictionary-size or "
                "--use-sharded-state; remove it"
            )
        with torch.device("cpu"), torch.random.fork_rng(devices=[]):
            limit = self.config.new_position().max_length
        longest = max(self.lengths)
        if limit is not None and longest > limit:
            raise UserError(f"--valid-lengths {longest} is beyond this model's table of {limit} positions; lower it")
        for split, ids in self.ids.items():
            if longest > len(ids):
                raise UserError(f"--valid-lengths {longest} is over the {split} split's {len(ids):,} tokens; lower it")

    @cached_property
    def ids(self) -> dict[str, np.ndarray]:
        vocabulary = self.trainer.task.alibi_vocabulary
        return {
            split: np.concatenate([read_ids(part.parent, part.name, vocabulary) for part in parts])
            for split, parts in self.text.valid.items()
        }

    def nll(self, split: str, first_tokens: int | None = None) -> dict[int, float]:
        """In nats a token, by length."""
        if not self.lengths:
            return {}
        trainer = self.trainer
        network = self._network()
        ids = self.ids[split][:first_tokens]
        ranks = Ranks(trainer.device, trainer.data_parallel_rank, trainer.data_parallel_world_size)
        batch_tokens = ranks.least(batch_tokens_for(network))
        by_length = {}
        for length in self.lengths:
            with out_of_memory_advice("--valid-lengths"):
                losses = window_losses(network, ids, length, length, batch_tokens, ranks, lambda _: None)
            by_length[length] = float(losses.mean(dtype=np.float64))
            if not math.isfinite(by_length[length]):
                raise UserError(f"the validation loss at length {length} is not finite; use --bf16 instead of --fp16")
        return by_length

    def _network(self) -> Transformer:
        """The model itself, or else a copy of its weights in our network."""
        model = self.trainer.get_model()
        if isinstance(model.decoder, Transformer) and not self.trainer.is_fsdp:
            return model.decoder.eval()
        assert self.config is not None
        copy = network_with(self.config, model.state_dict(), "the model in training")
        return copy.to(self.trainer.device, next(model.parameters()).dtype)
