"""`fairseq-eval-lm --remove-bpe` gives the perplexity of whole words."""

import logging
import re
from typing import Any

import torch
from fairseq.models import BaseFairseqModel
from fairseq.sequence_scorer import SequenceScorer

from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.errors import UserError

logger = logging.getLogger(__name__)

_MARK = "@@"
_OTHER_MARKS = re.compile(r"(▁|Ġ|##)[a-z]")  # of SentencePiece, byte-level BPE and WordPiece


@patch(BaseFairseqModel, "prepare_for_inference_", expects="self.make_generation_fast_(")
def _look_for_the_mark(original: Function, self: Any, cfg: Any) -> None:
    """fairseq looks for words that end in the flag's value, even in "subword_nmt"."""
    asked = cfg.common_eval.post_process
    if hasattr(self, "supported_targets") and asked in ("subword_nmt", _MARK, f"{_MARK} ", "none"):
        self.joins_subwords = asked != "none"  # the scorer sees the models, but not the config
        cfg.common_eval.post_process = f"{_MARK} " if self.joins_subwords else None
    original(self, cfg)


@patch(SequenceScorer, "generate", expects='"positional_scores": avg_probs_i')
def _keep_words_whole(original: Function, self: Any, models: list[Any], sample: Any, **kwargs: Any) -> Any:
    """fairseq counts a word twice if a sample ends inside it. So its first pieces wait for the next sample."""
    hypotheses = original(self, models, sample, **kwargs)
    if getattr(models[0], "joins_subwords", False) and "nsentences" in sample:
        if not hasattr(self, "joiner"):
            self.joiner = _Joiner(models[0].decoder.dictionary)
        for (hypothesis,) in hypotheses:
            self.joiner.join(hypothesis)
    return hypotheses


class _Joiner:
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
