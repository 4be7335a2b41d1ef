"""A checkpoint as a model of lm-evaluation-harness. It cuts texts into windows as the `hf` model does."""

import logging
import sys
from collections import defaultdict
from dataclasses import replace
from typing import Any

import lm_eval.models  # noqa: F401  The harness registers its own models only while it knows no other.
from lm_eval.api.model import LM
from lm_eval.api.registry import register_model

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.evaluation.continuations import Request, answers
from alibi_plugin.language_model import LanguageModel
from alibi_plugin.network import generate
from alibi_plugin.options import Decoding
from alibi_plugin.output.progress import progress

logger = logging.getLogger(__name__)

_USUAL_WINDOW = 2048
_USUAL_NEW_TOKENS = 256
_PROMPTS_AT_ONCE = 16
_SHOTS = "that hides few-shot examples too, so set the task's fewshot_delimiter to one line end"
_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")


class HarnessModel(LM):
    """For `lm_eval.simple_evaluate`. Texts are cut on the left to `max_length` tokens."""

    def __init__(self, model: LanguageModel, max_length: int | None = None) -> None:
        super().__init__()
        self.model, network = model, model.network
        usual = network.embed_positions.max_length or max(_USUAL_WINDOW, network.config.tokens_per_sample)
        self.max_length = max_length or usual
        network.check_length(self.max_length)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool | None]]:
        wanted = [self._within_window(self.model.request(_without_trailing_space(*each.args))) for each in requests]
        self.model.note_unknown([each.ids[-each.scored :] for each in wanted if each.scored], "continuations'")
        self.model.note_blank_lines([each.ids for each in wanted], _SHOTS)
        return [(each.log_prob, each.is_greedy) for each in answers(self.model.network, wanted, True, True)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        texts = [self.model.request(("", each.args[0])).ids for each in requests]
        self.model.note_unknown(texts, "texts'")
        self.model.note_blank_lines(texts)
        if not self.model.codec.tokenizer.lossless:
            logger.warning("the tokenizer drops some text, such as repeated spaces, which flatters bits per byte")
        windows = [self._windows(ids) for ids in texts]
        found = iter(answers(self.model.network, [window for each in windows for window in each], False, True))
        return [sum(next(found).log_prob for _ in each) for each in windows]

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike: dict[tuple[Decoding, tuple[str, ...]], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            decoding, stops = _decoding(request.args[1])
            stops += tuple(filter(None, [self.model.codec.end_of_text]))
            alike[replace(decoding, seed=index) if decoding.samples else decoding, stops].append(index)
        self.model.note_blank_lines([self.model.codec.prompt_ids(each.args[0]) for each in requests], _SHOTS)
        texts: dict[int, str] = {}
        with progress("generating", len(requests)) as advance:
            for (decoding, stops), indices in alike.items():
                for first in range(0, len(indices), _PROMPTS_AT_ONCE):
                    batch = indices[first : first + _PROMPTS_AT_ONCE]
                    continued = self._continued([requests[index].args[0] for index in batch], decoding)
                    texts |= {index: _before(text, stops) for index, text in zip(batch, continued, strict=True)}
                    advance(len(batch))
        return [texts[index] for index in range(len(requests))]

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this with its results."""
        checkpoint = self.model.checkpoint
        return {"checkpoint": str(checkpoint.path), "model_sha": checkpoint.sha256, "max_length": self.max_length}

    def _within_window(self, request: Request) -> Request:
        if request.scored > self.max_length:
            raise UserError(f"a continuation has {request.scored:,} tokens; raise --max-length to that")
        return Request(request.ids[-self.max_length - 1 :], request.scored)

    def _windows(self, ids: list[int]) -> list[Request]:
        """Each token is scored once. The last window reaches back to be as long as the others."""
        size, tokens = self.max_length, len(ids) - 1
        spans = ((first, min(tokens, first + size)) for first in range(0, tokens, size))
        return [Request(ids[max(0, stop - size) : stop + 1], stop - first) for first, stop in spans]

    def _continued(self, prompts: list[str], decoding: Decoding) -> list[str]:
        if (room := self.max_length - decoding.max_new_tokens - 1) < 1:
            raise UserError(f"{decoding.max_new_tokens} new tokens leave no room for a prompt; raise --max-length")
        ids = [self.model.codec.prompt_ids(prompt)[-room:] for prompt in prompts]
        new_ids = generate(self.model.network, ids, decoding)
        return [self.model.continuation(*each) for each in zip(prompts, ids, new_ids, strict=True)]


def _without_trailing_space(context: str, continuation: str) -> tuple[str, str]:
    kept = context.rstrip()
    return kept, context[len(kept) :] + continuation


def _decoding(options: dict[str, Any]) -> tuple[Decoding, tuple[str, ...]]:
    if unknown := options.keys() - {*_LIMIT_NAMES, "until", "do_sample", "temperature", "top_k", "top_p", "num_beams"}:
        raise UserError(f"generation has no setting {min(unknown)}; remove it from the task or from --gen_kwargs")
    until = options.get("until") or []
    stops = tuple(filter(None, [until] if isinstance(until, str) else until))
    limit = next((int(options[name]) for name in _LIMIT_NAMES if options.get(name)), _USUAL_NEW_TOKENS)
    decoding = Decoding(limit, int(options.get("num_beams", 1)), stop_at_newline="\n" in stops)
    if options.get("do_sample", bool(options.get("temperature"))):
        sampling: dict[str, Any] = {name: options.get(name) or None for name in ("temperature", "top_k", "top_p")}
        decoding = replace(decoding, sample=True, **sampling)
    return decoding, stops


def _before(text: str, stops: tuple[str, ...]) -> str:
    return text[: min((text.index(stop) for stop in stops if stop in text), default=len(text))]


def run_harness(model: LanguageModel, max_length: int | None, flags: list[str]) -> None:
    """The harness's own command, with these flags."""
    from lm_eval.__main__ import cli_evaluate

    _Given.settings, own_arguments = (model, max_length), sys.argv
    sys.argv = ["alibi-lm harness", "run", "--model", "alibi", "--device", str(model.device), *flags]
    try:
        cli_evaluate()
    except (ValueError, NotImplementedError, ConnectionError) as error:
        if isinstance(error, UserError):
            raise
        raise UserError(f"the harness stopped ({first_line(error)[:300]}); see `lm-eval run --help`") from None
    finally:
        sys.argv = own_arguments


@register_model("alibi")
class _Given(HarnessModel):
    """The command builds its model by name. Batches are sized to the device, whatever it asks for."""

    settings: tuple[LanguageModel, int | None]

    def __init__(self, max_length: int | None = None, **others: Any) -> None:
        if unknown := others.keys() - {"device", "batch_size", "max_batch_size", "trust_remote_code"}:
            raise UserError(f"--model_args takes only max_length, not {min(unknown)}; see `alibi-lm harness --help`")
        super().__init__(self.settings[0], max_length or self.settings[1])
        trained = self.model.network.config.tokens_per_sample
        logger.info(
            "windows have up to %d tokens (--max-length), and the model was trained at %d", self.max_length, trained
        )
