"""`fairseq-interactive` and the hub continue a prompt, never cut it short, and search as they were asked to."""

import copy
import math
from functools import partial
from typing import Any

import torch
from fairseq.search import DiverseSiblingsSearch, Sampling
from fairseq.sequence_generator import SequenceGenerator
from torch import Tensor

from alibi_plugin.compat.patching import Function, Overlay
from alibi_plugin.errors import UserError


def continue_prompts(
    task: Any, upstream_step: Function, generator: Any, models: Any, sample: Any, *args: Any, **kwargs: Any
) -> Any:
    """fairseq counts the prompt towards --max-len-b, and has one limit for a whole batch.

    So prompts of equal length go together, each group with its own limit.
    """
    is_search = isinstance(generator, SequenceGenerator)
    if is_search and "nsentences" in sample:  # only batches of a binarized split have it
        raise UserError("fairseq-generate is for translation; use fairseq-interactive or `alibi-lm generate`")
    if not is_search or any(given is not None for given in (*args, *kwargs.values())):
        return upstream_step(generator, models, sample, *args, **kwargs)
    tokens: Tensor = sample["net_input"]["src_tokens"]
    lengths = tokens.ne(task.source_dictionary.pad()).sum(1)
    _check_words(task, tokens, lengths, generator.vocab_size)
    hypotheses: dict[int, Any] = {}
    for length in lengths.unique().tolist():
        rows = (lengths == length).nonzero().squeeze(1)
        group = {"net_input": {"src_tokens": tokens[rows, :length], "src_lengths": lengths[rows]}}
        generated = upstream_step(_for_prompt(generator, length - 1), models, group)
        hypotheses.update(zip(rows.tolist(), generated, strict=True))
    return [hypotheses[row] for row in range(len(tokens))]


def _check_words(task: Any, tokens: Tensor, lengths: Tensor, predicted: int) -> None:
    words, prompts = task.source_dictionary, tokens[:, 1:]
    inside = torch.arange(1, tokens.size(1), device=tokens.device) < lengths[:, None]
    if (inside & ((prompts == words.pad()) | (prompts == words.eos()))).any():
        raise UserError("fairseq would cut the prompt at its </s> or <pad>; remove it, or use `alibi-lm generate`")
    if task.target_dictionary is not words and (tokens >= predicted).any():
        raise UserError(f"the prompt has {words[int(tokens.max())]!r}, beyond --output-dictionary-size; drop it")
    # --remove-bpe adds each word that it prints to the dictionary, though the model has no such word.
    tokens.masked_fill_(tokens >= predicted, words.unk())


def _for_prompt(generator: SequenceGenerator, prompt: int) -> SequenceGenerator:
    if prompt >= generator.max_len - 1:
        raise UserError(f"the prompt fills this model's {generator.max_len} positions; shorten it")
    roomier = copy.copy(generator)
    roomier.max_len_b += prompt
    most = min(int(roomier.max_len_a * (prompt + 1) + roomier.max_len_b), roomier.max_len - 1)
    if generator.min_len > most:
        raise UserError(f"--min-len {generator.min_len} is over the longest output, {most}; raise --max-len-b")
    too_wide = isinstance(generator.search, DiverseSiblingsSearch) and 2 * generator.beam_size > generator.vocab_size
    if too_wide or generator.beam_size % getattr(generator.search, "num_groups", 1):
        raise UserError(f"this diverse search can't run with --beam {generator.beam_size}; lower it")
    parts = vars(roomier)  # assigning an attribute would reach the submodules that the copy shares
    parts |= {"unk_penalty": 0, "repeat_ngram_blocker": partial(_steer_new_words, generator, prompt)}
    if isinstance(generator.search, Sampling):
        parts["search"] = Overlay(generator.search, step=partial(_sample, generator.search))
    if generator.temperature != 1 and any(map(_is_adaptive, generator.model.models)):
        parts["model"] = Overlay(generator.model, forward_decoder=partial(_temper_words, generator.model))
    return roomier


def _steer_new_words(
    generator: SequenceGenerator, prompt: int, tokens: Tensor, log_probs: Tensor, _: int, __: int, step: int
) -> Tensor:
    """The prompt is not a choice, so it may repeat itself and have unknown words."""
    if step >= prompt:
        log_probs[:, generator.unk] -= generator.unk_penalty
        if blocker := generator.repeat_ngram_blocker:
            _block_repeats(tokens[:, 1 : step + 1], log_probs, blocker.no_repeat_ngram_size)
    return log_probs


def _block_repeats(text: Tensor, log_probs: Tensor, size: int) -> None:
    """fairseq compares with the padding after the text, and so blocks nothing."""
    if (length := text.size(1)) >= size:
        grams = text.unfold(1, size, 1)
        rows, places = (grams[..., :-1] == text[:, None, length - size + 1 :]).all(-1).nonzero(as_tuple=True)
        log_probs[rows, grams[rows, places, -1]] = -math.inf
        if log_probs.isinf().all():
            raise UserError(f"--no-repeat-ngram-size {size} leaves no word before --min-len; change one")


def _sample(search: Sampling, step: int, log_probs: Tensor, *args: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The one word that the prompt or the length limit allows may be so unlikely that its probability rounds to 0."""
    search.sampling_topk = min(search.sampling_topk, log_probs.size(-1))
    total = log_probs.logsumexp(-1)
    lift = total.where(total < -60, 0)
    scores, words, beams = search.step(step, log_probs - lift[..., None], *args)
    return scores + lift, words, beams


def _is_adaptive(model: Any) -> bool:
    return getattr(model.decoder, "adaptive_softmax", None) is not None


def _temper_words(ensemble: Any, tokens: Tensor, encoded: Any, states: Any, temperature: float) -> tuple[Tensor, Any]:
    """fairseq scales the features, which for an adaptive softmax tempers the choice of band, not of word."""
    log_probs, attention = ensemble.forward_decoder(tokens, encoded, states, 1.0)
    return (log_probs.float() / temperature).log_softmax(-1), attention
