"""`fairseq-eval-lm` prints the perplexity of the whole split, with the context that was asked for, or fails."""

import filecmp
import inspect
import logging
import math
import re
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import torch
from fairseq.data import LMContextWindowDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.models import BaseFairseqModel
from fairseq.sequence_scorer import SequenceScorer

from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.errors import UserError, out_of_memory_advice

logger = logging.getLogger(__name__)

_MARK = "@@"
_OTHER_MARKS = re.compile(r"(▁|Ġ|##)[a-z]")  # of SentencePiece, byte-level BPE and WordPiece


def loader_of_every_token(task: Any, upstream_loader: Function, *args: Any, **kwargs: Any) -> Any:
    """In place of the task's `eval_lm_dataloader`, which skips samples that are too long."""
    call = inspect.signature(upstream_loader).bind(*args, **kwargs)
    call.apply_defaults()
    given = call.arguments
    dataset, context = given["dataset"], given["context_window"]
    if given["num_shards"] > 1:
        raise UserError("fairseq-eval-lm would print one shard's perplexity; use one process, or `alibi-lm eval`")
    if context < 0 or (context and task.args.add_bos_token):
        raise UserError("--context-window can't be negative or go with --add-bos-token; remove it")
    longest = int(dataset.sizes.max()) + context + int(task.args.add_bos_token)
    if given["max_positions"] and longest > given["max_positions"]:
        raise UserError(
            f"this model takes {given['max_positions']} tokens, and samples have up to {longest}; "
            "lower --tokens-per-sample with --sample-break-mode none, or use `alibi-lm eval`"
        )
    mode = str(task.args.sample_break_mode)
    _check_covers_split(dataset, task.source_dictionary.pad(), by_document=mode == "complete_doc")
    for split in (name for name, loaded in task.datasets.items() if loaded is dataset):
        _check_is_whole_split(task.args.data, split)
    dataset.pad_to_bsz = None  # rows of padding change no score, and fairseq fails on them
    if mode == "none":  # blocks cut through words, which `_WordJoiner` joins again
        dataset.ordered_indices = partial(np.arange, len(dataset))
    if given["max_tokens"]:
        given["max_tokens"] = max(given["max_tokens"], longest)
    if context:  # each worker would carry on from its own last batch
        given["num_workers"] = min(given["num_workers"], 1)
    return upstream_loader(*call.args, **call.kwargs)


def _check_is_whole_split(data: str, split: str) -> None:
    """fairseq loads only the first shard."""
    first, *others = map(Path, data.split(":"))
    for other, name in product(others, (f"{split}.bin", split)):
        ours, theirs = first / name, other / name
        if theirs.is_file() and not (ours.is_file() and (ours.samefile(theirs) or filecmp.cmp(ours, theirs, False))):
            raise UserError(f"only {first}'s part of {split!r} would be scored; use `alibi-lm eval` for all shards")


def _check_covers_split(samples: Any, pad: int, by_document: bool) -> None:
    lines = samples
    while hasattr(lines, "dataset"):
        lines = lines.dataset
    covered, tokens = (int(np.sum(each.sizes, dtype=np.int64)) for each in (samples, lines))
    if by_document:  # blank lines part the documents, and belong to none
        tokens -= int(np.sum(lines.sizes == 1))
    if not tokens:
        raise UserError("the split has only blank lines; use --sample-break-mode none")
    if covered != tokens:
        raise UserError(
            f"only {covered:,} of the split's {tokens:,} tokens would be scored; "
            "use --sample-break-mode none, without --shorten-method"
        )
    if isinstance(lines, MMapIndexedDataset):
        has_pad = (np.frombuffer(lines._bin_buffer, lines._index.dtype) == pad).any()
    else:
        has_pad = any(lines[index].eq(pad).any() for index in range(len(lines)))
    if has_pad:
        raise UserError("the split has the word <pad>, which would never be scored; replace it and prepare it again")


@patch(LMContextWindowDataset, "num_tokens", expects="return self.dataset.num_tokens(index)")
def _count_the_context(original: Function, self: Any, index: int) -> int:
    """Batches are filled by this count, so without the context a small stride makes them enormous."""
    return int(original(self, index)) + self.context_window


@patch(BaseFairseqModel, "prepare_for_inference_", expects="self.make_generation_fast_(")
def _heed_bf16_and_remove_bpe(original: Function, self: Any, cfg: Any) -> None:
    """The commands cast only for --fp16, and look for words that end in --remove-bpe's value, even "subword_nmt"."""
    if cfg.common.bf16 and cfg.common_eval.path:  # without a --path, the config is the training run's
        self.to(torch.bfloat16)
    asked = cfg.common_eval.post_process
    if hasattr(self, "supported_targets") and asked in ("subword_nmt", _MARK, f"{_MARK} ", "none"):
        self.joins_subwords = asked != "none"  # the scorer sees the models, but not the config
        cfg.common_eval.post_process = f"{_MARK} " if self.joins_subwords else None
    original(self, cfg)


@patch(SequenceScorer, "generate", expects='"positional_scores": avg_probs_i')
def _score_in_bounded_memory(original: Function, self: Any, models: list[Any], sample: Any, **kwargs: Any) -> Any:
    """fairseq holds all the logits twice over, and leaves infinite losses out of the mean."""
    with out_of_memory_advice("--max-tokens or --tokens-per-sample"), torch.no_grad():
        if all(hasattr(model, "target_log_probs") for model in models):
            hypotheses = _hypotheses(models, sample, self.pad)
        else:
            hypotheses = original(self, models, sample, **kwargs)
    if not torch.cat([each["positional_scores"] for (each,) in hypotheses]).isfinite().all():
        raise UserError("some tokens have no finite loss; the model has diverged, or needs scoring without --fp16")
    if getattr(models[0], "joins_subwords", False) and "nsentences" in sample:
        if not hasattr(self, "joiner"):
            self.joiner = _WordJoiner(models[0].decoder.dictionary)
        for (hypothesis,) in hypotheses:
            self.joiner.join(hypothesis)
    return hypotheses


def _hypotheses(models: list[Any], sample: Any, pad: int) -> list[list[dict[str, Any]]]:
    for model in models:
        model.eval()
    targets = sample["target"]
    each = [model.target_log_probs(sample["net_input"]["src_tokens"], targets) for model in models]
    log_probs = torch.stack(each).logsumexp(0) - math.log(len(models))  # an ensemble averages probabilities
    rows = [(target[target != pad], row[target != pad]) for target, row in zip(targets, log_probs, strict=True)]
    unused = {"attention": None, "alignment": None}
    return [[{"tokens": tokens, "score": row.mean(), "positional_scores": row, **unused}] for tokens, row in rows]


class _WordJoiner:
    """fairseq counts a word twice if a sample ends inside it. So its first pieces wait for the next sample."""

    def __init__(self, dictionary: Any) -> None:
        self.bos = dictionary.bos()
        self.pieces = {index for index, symbol in enumerate(dictionary.symbols) if symbol.endswith(_MARK)}
        self.waiting: dict[str, torch.Tensor] = {}
        if not self.pieces and any(map(_OTHER_MARKS.match, dictionary.symbols)):
            raise UserError(f"--remove-bpe knows only subwords that end in {_MARK}; use `alibi-lm eval` for these")
        if not self.pieces:
            logger.warning("--remove-bpe has nothing to join, as no symbol ends in %s", _MARK)

    def join(self, hypothesis: dict[str, Any]) -> None:
        start = int(hypothesis["tokens"][0] == self.bos)  # fairseq expects --add-bos-token's to stay first
        for key, waiting in self.waiting.items():
            hypothesis[key] = torch.cat([hypothesis[key][:start], waiting, hypothesis[key][start:]])
        tokens = hypothesis["tokens"].tolist()
        while tokens and tokens[-1] in self.pieces:
            tokens.pop()
        for key in ("tokens", "positional_scores"):
            hypothesis[key], self.waiting[key] = hypothesis[key][: len(tokens)], hypothesis[key][len(tokens) :]
