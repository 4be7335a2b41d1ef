"""A checkpoint as a model of lm-evaluation-harness. Its settings mean what they mean to the harness's `hf` model."""

import json
import logging
import sys
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any
from unittest import mock

import lm_eval
import torch
from lm_eval.api.model import LM
from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows

from alibi_plugin.errors import UserError, first_line
from alibi_plugin.evaluation.continuations import Likelihood, Request, answers
from alibi_plugin.language_model import LanguageModel
from alibi_plugin.network import generate
from alibi_plugin.options import EXTRAPOLATING, SPECIALS, UNK, Decoding
from alibi_plugin.progress import progress

logger = logging.getLogger(__name__)

_USUAL_WINDOW = 2048
_USUAL_TOP_K = 50  # of transformers, and so of the `hf` model
_PROMPTS_AT_ONCE = 16
_LIMIT_NAMES = ("max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens")
_SETTINGS = {"max_gen_toks", "until", "do_sample", "temperature", "top_k", "top_p", "num_beams"}
_PATH_KEYS = ("use_cache", "config_source", "dataset_path", "data_files", "data_dir", "cache_dir")  # in results
_OWNER = "alibi-lm model"  # a key in the harness's cache


class HarnessModel(LM):
    """For `lm_eval.simple_evaluate`. Texts are cut on the left to `max_length` tokens."""

    def __init__(self, model: LanguageModel, max_length: int | None = None) -> None:
        super().__init__()
        self.model = model
        config = model.network.config
        usual = max(config.tokens_per_sample, _USUAL_WINDOW if config.position in EXTRAPOLATING else 0)
        self.max_length = max_length or usual
        model.network.check_length(self.max_length)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool | None]]:
        def keep(index: int, answer: Likelihood) -> None:
            self.cache_hook.add_partial("loglikelihood", requests[index].args, tuple(answer))

        whole = [self._request(*each.args) for each in requests]
        windows = self._last_tokens([each.ids for each in whole], self.max_length + 1)
        wanted = [Request(ids, each.scored) for ids, each in zip(windows, whole, strict=True)]
        return [(each.log_prob, each.is_greedy) for each in answers(self.model.network, wanted, True, True, keep)]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        windows = [self._windows(each.args[0]) for each in requests]
        found = iter(answers(self.model.network, [window for each in windows for window in each], False, True))
        return [sum(next(found).log_prob for _ in each) for each in windows]

    def generate_until(self, requests: list[Any]) -> list[str]:
        alike: dict[tuple[Decoding, tuple[str, ...]], list[int]] = defaultdict(list)
        for index, request in enumerate(requests):
            alike[self._decoding(request.args[1])].append(index)
        seeds = torch.randint(2**62, [len(requests)]).tolist()  # --seed has seeded torch
        texts = [""] * len(requests)
        with progress("generating", len(requests)) as advance:
            for (decoding, stops), indices in alike.items():
                prompts = [self.model.codec.prompt_ids(requests[index].args[0]) for index in indices]
                ids = dict(zip(indices, self._last_tokens(prompts, self._room(decoding)), strict=True))
                for first in range(0, len(indices), _PROMPTS_AT_ONCE):
                    batch = indices[first : first + _PROMPTS_AT_ONCE]
                    own_seeds = [seeds[index] for index in batch]
                    own_ids = [ids[index] for index in batch]
                    written = generate(self.model.network, own_ids, decoding, self.model.codec.stop_ids, own_seeds)
                    for index, new_ids in zip(batch, written, strict=True):
                        text = self.model.continuation(requests[index].args[0], ids[index], new_ids)
                        texts[index] = postprocess_generated_text(text, list(stops), None)
                        self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])
                    advance(len(batch))
        return texts

    def get_model_info(self) -> dict[str, Any]:
        """The harness records this with its results."""
        checkpoint, network = self.model.checkpoint, self.model.network
        info = {"checkpoint": checkpoint.path.name, "model_sha": checkpoint.sha256, "max_length": self.max_length}
        settings = {name: getattr(network.config, name) for name in ("position", "attention_window")}
        return info | settings | {"model_dtype": str(network.dtype)}

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness finds an answer by its request alone, so a cache is bound to one model."""
        cache = cache_hook.dbdict
        model = json.dumps(self.get_model_info() | {"checkpoint": None}, sort_keys=True)
        if cache and cache.get(_OWNER) != model:
            raise UserError("the cache has answers of another checkpoint, window or dtype; give --use_cache a new name")
        if cache is not None:
            cache[_OWNER] = model
        super().set_cache_hook(cache_hook)

    def _request(self, context: str, continuation: str) -> Request:
        kept = context.rstrip()  # as the harness does, since a word's token has the space before it
        join = " " if self.model.codec.tokenizer.pretokenized else ""  # two whole words would merge into an unknown one
        request = self.model.request((kept, context[len(kept) :] + join + continuation))
        if request.scored > self.max_length:
            raise UserError(f"a continuation has {request.scored:,} tokens; raise --max-length to that")
        answer = request.ids[len(request.ids) - request.scored :]
        if sum(token == self.model.codec.unknown_id for token in answer) > continuation.count(SPECIALS[UNK]):
            raise UserError(
                f"the model lacks a word of the answer {continuation[:40]!r}, which would be scored as a cheap <unk>; "
                "use a model of `prepare`'s default tokenizer"
            )
        return request

    def _windows(self, text: str) -> list[Request]:
        start, *ids = self.model.request(("", text)).ids
        if self.model.codec.decode(ids) not in (text, f" {text}"):
            raise UserError(
                f"the model's tokens drop or change part of the text {text[:40]!r}, which would flatter "
                "the harness's figures; score it with `alibi-lm eval --text`"
            )
        windows = get_rolling_token_windows(ids, start, self.max_length, context_len=1)
        return [Request([*inputs, target[-1]], len(target)) for inputs, target in windows]

    def _last_tokens(self, texts: list[list[int]], most: int) -> list[list[int]]:
        if cut := sum(len(ids) > most for ids in texts):
            logger.warning("%d of %d prompts lose their start in windows of %d", cut, len(texts), self.max_length)
        return [ids[-most:] for ids in texts]

    def _room(self, decoding: Decoding) -> int:
        """For a prompt, after the token that it follows."""
        if (room := self.max_length - decoding.max_new_tokens - 1) < 1:
            raise UserError(
                f"{decoding.max_new_tokens} new tokens leave no room for a prompt in a window of {self.max_length}; "
                "lower max_gen_toks with --gen_kwargs, or raise --max-length"
            )
        return room

    def _decoding(self, given: dict[str, Any]) -> tuple[Decoding, tuple[str, ...]]:
        options = normalize_gen_kwargs(given)
        if fault := _fault_in(given, options, is_cached=self.cache_hook.dbdict is not None):
            raise UserError(f"{fault}, in the task or with --gen_kwargs")
        stops = tuple(filter(None, handle_stop_sequences(options["until"], self.model.codec.end_of_text)))
        beam = int(options.get("num_beams", 1))
        decoding = Decoding(options["max_gen_toks"], beam, stop_at_newline="\n" in stops)
        if options["do_sample"]:
            limits = {"top_k": options.get("top_k", _USUAL_TOP_K) or None, "top_p": options.get("top_p")}
            decoding = replace(decoding, temperature=float(options["temperature"]), **limits)
        return decoding, stops


def _fault_in(given: dict[str, Any], options: dict[str, Any], is_cached: bool) -> str | None:
    """`options` are the `given` settings as the harness reads them."""
    temperature = float(given.get("temperature", 0))
    limits = {name: int(given[name]) for name in _LIMIT_NAMES if given.get(name)}
    if unknown := options.keys() - _SETTINGS:
        return f"generation has no setting {min(unknown)}; remove it"
    if len(set(limits.values())) > 1:
        return f"the limits {limits} contradict each other; make them equal"
    if not options["do_sample"]:  # some of the harness's own greedy tasks have a temperature of 1
        return None if temperature in (0, 1) else f"temperature={temperature} contradicts do_sample=false; change one"
    if temperature <= 0:
        return "do_sample=true needs a temperature above 0; set one, or do_sample=false"
    if int(given.get("num_beams", 1)) > 1:
        return "beam search does not sample; set num_beams=1 or do_sample=false"
    if is_cached and not given.get("do_sample"):
        return "the cache would repeat samples; set do_sample=true"
    return None


def _without_folders(value: Any, is_path: bool = False) -> Any:
    """Results are published, and a folder may name its user. A dataset's name on the Hub is no file here, and stays."""
    if isinstance(value, dict):
        return {key: _without_folders(each, is_path or key in _PATH_KEYS) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_folders(each, is_path) for each in value]
    is_local = is_path and isinstance(value, str) and value.startswith(("/", "~", ".."))
    return Path(value).name if is_local else value


def run_harness(model: HarnessModel, flags: list[str]) -> None:
    """The harness's own command, with these flags. Batches are sized to the device, whatever those ask for."""
    from lm_eval.__main__ import cli_evaluate

    def evaluate(real: Any = lm_eval.simple_evaluate, **settings: Any) -> Any:
        if unknown := settings["model_args"].keys() - {"trust_remote_code"}:
            raise UserError(f"the model takes no {min(unknown)} from --model_args; for its window, use --max-length")
        results = real(**settings | {"model": model})
        return results and results | {key: _without_folders(results[key]) for key in ("config", "configs")}

    trained = model.model.network.config.tokens_per_sample
    logger.info("windows have up to %d tokens (--max-length); the model was trained at %d", model.max_length, trained)
    words = ["alibi-lm harness", "run", "--model", "alibi", "--device", str(model.model.device), *flags]
    try:
        with mock.patch.object(sys, "argv", words), mock.patch.object(lm_eval, "simple_evaluate", evaluate):
            cli_evaluate()
    except UserError:
        raise
    except (ValueError, NotImplementedError, ConnectionError) as error:
        raise UserError(f"the harness stopped ({first_line(error)[:300]}); see `lm-eval run --help`") from None
