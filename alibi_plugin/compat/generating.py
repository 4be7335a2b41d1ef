"""`fairseq-interactive` and the hub continue a prompt, and never cut it short."""

import copy
from typing import Any

from fairseq.sequence_generator import SequenceGenerator
from fairseq.tasks.language_modeling import LanguageModelingTask
from torch import Tensor

from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.errors import UserError


@mend(LanguageModelingTask, "inference_step", expects='prefix_tokens = sample["net_input"]["src_tokens"]')
def _count_only_new_tokens(
    original: Function, self: Any, generator: Any, models: Any, sample: Any, *args: Any, **kwargs: Any
) -> Any:
    """fairseq counts the prompt towards --max-len-b, and has one limit for a whole batch.

    So prompts of equal length go together, each group with its own limit.
    """
    if not isinstance(generator, SequenceGenerator):
        return original(self, generator, models, sample, *args, **kwargs)
    if "nsentences" in sample:  # only batches of a binarized split have it
        raise UserError("fairseq-generate is for translation; use fairseq-interactive or `alibi-lm generate`")
    if any(given is not None for given in (*args, *kwargs.values())):
        return original(self, generator, models, sample, *args, **kwargs)
    tokens: Tensor = sample["net_input"]["src_tokens"]
    lengths = tokens.ne(self.source_dictionary.pad()).sum(1)
    hypotheses: dict[int, Any] = {}
    for length in lengths.unique().tolist():
        rows = (lengths == length).nonzero().squeeze(1)
        group = {"net_input": {"src_tokens": tokens[rows, :length], "src_lengths": lengths[rows]}}
        generated = original(self, _with_room_for(generator, length - 1), models, group)
        hypotheses.update(zip(rows.tolist(), generated, strict=True))
    return [hypotheses[row] for row in range(len(tokens))]


def _with_room_for(generator: SequenceGenerator, prompt: int) -> SequenceGenerator:
    if prompt >= generator.max_len - 1:
        raise UserError(f"the prompt fills this model's {generator.max_len} positions; shorten it")
    roomier = copy.copy(generator)
    roomier.max_len_b += prompt
    most = min(int(roomier.max_len_a * (prompt + 1) + roomier.max_len_b), roomier.max_len - 1)
    if generator.min_len > most:
        raise UserError(f"--min-len {generator.min_len} is over the longest output, {most}; raise --max-len-b")
    return roomier
