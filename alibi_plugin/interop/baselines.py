"""A causal model of `transformers`, by name or folder: its files, and the model as a baseline to score."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.errors import UserError, first_line, import_extra
from alibi_plugin.evaluation.options import Scoring
from alibi_plugin.evaluation.scoring import tokens_that_fit
from alibi_plugin.evaluation.sweep import text_provenance
from alibi_plugin.files import printable
from alibi_plugin.network.loss import log_softmax
from alibi_plugin.options import ModelOptions, flag
from alibi_plugin.text.codec import TokenStream
from alibi_plugin.text.hf_tokenizer import PretrainedTokenizer, codec_for, whole_text_vocabulary

EXPORT_TYPE = "alibi_lm"  # the `model_type` of our own exports

_DEFAULT_SHORTEST = 128  # of the default lengths, for a model without a limit
_LOGITS_AT_ONCE = 2**22
_MPT_FLOATS = {"clip_qkv", "softmax_scale", "logit_scale", "embedding_fraction", "layer_norm_epsilon"}


def is_pretrained(path: Path) -> bool:
    """A folder with a config.json, or what can only be a name on the Hub."""
    if path.exists():
        return (path / "config.json").is_file()
    is_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", str(path)) and path.suffix != ".pt"
    return bool(is_name) and not Path(path.parts[0]).exists()


@dataclass(frozen=True)
class Repository:
    """The files of such a model."""

    path: Path
    trusts_code: bool = False
    runs_export_itself: bool = False  # one of our exports is run by this package's code, and not by its own

    def load(self, kind: str, **options: Any) -> Any:
        """With one of the library's Auto classes."""
        with quiet_transformers() as transformers:
            try:
                settings, _ = transformers.PreTrainedConfig.get_config_dict(str(self.path))
                if settings.get("model_type") == "mpt" and not self.trusts_code:
                    options["config"] = transformers.MptConfig.from_dict(_with_strict_types(settings))
                    if kind == "AutoConfig":
                        return options["config"]
                if settings.get("model_type") == EXPORT_TYPE and self.runs_export_itself:
                    return _export_class(kind).from_pretrained(str(self.path), **options)
                loader = getattr(transformers, kind).from_pretrained
                return loader(str(self.path), trust_remote_code=self.trusts_code, **options)
            except MemoryError:
                raise
            except Exception as error:  # the library's, the Hub's and the readers' errors share no base class
                raise UserError(self._why_not(error)) from None

    def model(self, dtype: torch.dtype = torch.float32) -> Any:
        model, loading = self.load("AutoModelForCausalLM", dtype=dtype, output_loading_info=True)
        if missing := loading["missing_keys"]:
            raise UserError(f"{self.path} lacks the weight {min(missing)}; give a whole causal language model")
        model.unused_weights = sorted(loading["unexpected_keys"])
        return model.eval()

    def tokenizer(self) -> PretrainedTokenizer:
        tokenizer = self.load("AutoTokenizer")
        if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer("a 1 .", add_special_tokens=False).input_ids:
            raise UserError(f"{self.path} has no fast tokenizer; save its tokenizer.json with it")
        starts = [tokenizer.bos_token_id, *tokenizer("").input_ids[:1], tokenizer.eos_token_id]
        if (start := next((each for each in starts if each is not None), None)) is None:
            raise UserError(f"the tokenizer of {self.path} has no BOS or EOS to put before a text; declare one")
        model = json.loads(saved := tokenizer.backend_tokenizer.to_str())["model"]
        unknown = model["unk_id"] if "unk_id" in model else model["vocab"].get(model.get("unk_token"))
        unknown = None if unknown == start else unknown
        splits_specials = bool(tokenizer.split_special_tokens)
        return PretrainedTokenizer(
            saved.encode(), start, unknown, tokenizer.eos_token, splits_specials, self._needs_start(tokenizer)
        )

    def _needs_start(self, tokenizer: Any) -> bool:
        """Our exports' tokenizers all put a token before a text, whether or not the model always saw it first."""
        if (config := self.load("AutoConfig")).model_type == EXPORT_TYPE:
            return config.network.get("needs_start", False)
        return tokenizer("").input_ids[:1] == [tokenizer.bos_token_id]

    def _why_not(self, error: Exception) -> str:
        if "trust_remote_code" in str(error):
            remedy = "if you trust it, `eval` and `context` take --trust-remote-code"
            return f"{self.path} has code of its own, so it can't be converted; {remedy}"
        cause = " ".join(str(error).split())[:200] or first_line(error)
        if self.path.exists():
            return f"transformers can't open {self.path} as a causal language model ({cause}); check the folder"
        return f"{self.path} is not a file, nor a causal model that the Hub gives ({cause}); check the path or name"


def _export_class(kind: str) -> Any:
    from transformers import PreTrainedTokenizerFast

    from alibi_plugin.interop.modeling import AlibiConfig, AlibiForCausalLM

    return {"AutoConfig": AlibiConfig, "AutoTokenizer": PreTrainedTokenizerFast}.get(kind, AlibiForCausalLM)


def _with_strict_types(settings: dict[str, Any]) -> dict[str, Any]:
    """Published MPT configs write 6 for 6.0, and the reverse, which `transformers` refuses."""

    def typed(name: str, value: Any) -> Any:
        if name == "attn_pdrop":  # it must be a whole number there, and no dropout applies to scoring
            return 0
        if isinstance(value, dict):
            return _with_strict_types(value)
        if type(value) is int and name in _MPT_FLOATS:
            return float(value)
        return int(value) if type(value) is float and value.is_integer() and name not in _MPT_FLOATS else value

    return {name: typed(name, value) for name, value in settings.items()}


@contextmanager
def quiet_transformers() -> Iterator[Any]:
    """Without its progress bars and advice, since we report what matters ourselves."""
    transformers = import_extra("transformers", "transformers")
    settings = transformers.utils.logging
    verbosity, had_bars = settings.get_verbosity(), settings.is_progress_bar_enabled()
    settings.set_verbosity_error()
    settings.disable_progress_bar()
    try:
        yield transformers
    finally:
        settings.set_verbosity(verbosity)
        if had_bars:
            settings.enable_progress_bar()


class Baseline:
    """A `Scorable` that `transformers` runs."""

    is_rotary = False  # as far as --rope-scaling goes
    network = None

    def __init__(
        self, repository: Repository, name: str, device: torch.device, options: ModelOptions, base_length: int | None
    ) -> None:
        self.repository, self.name, self.device, self.options = repository, name, device, options
        self.dtype: torch.dtype = getattr(torch, options.dtype)
        config = repository.load("AutoConfig")
        if getattr(getattr(config, "attn_config", None), "alibi_bias_max", 8) != 8:
            raise UserError(f"transformers ignores the alibi_bias_max of {name}; `convert` it, and score that")
        self.kind = config.model_type
        if self.kind == "bloom" and self.dtype.itemsize < 4:  # it rounds slope × position, not × distance
            raise UserError(f"transformers garbles BLOOM's bias in half precision; use float32, or `convert` {name}")
        sizes = config.get_text_config()
        self.limit = getattr(sizes, "max_position_embeddings", None) or getattr(sizes, "max_seq_len", None)
        self.base_length = base_length or (max(1, self.limit // 16) if self.limit else _DEFAULT_SHORTEST)
        self.codec = codec_for(whole_text_vocabulary(repository.tokenizer(), sizes.vocab_size, str(repository.path)))

    @cached_property
    def _model(self) -> Any:
        model = self.repository.model()
        _check_is_causal(model, self.name)
        sha256 = _sha256(model)
        if self.dtype != torch.float32:  # only `from_pretrained` knows which values must stay in float32
            del model
            model = self.repository.model(self.dtype)
        model.weights_sha256 = sha256
        return model.to(self.device)

    def release(self) -> None:
        del self._model

    def check(self, scoring: Scoring, text: TokenStream) -> None:
        settings = vars(scoring) | vars(self.options)
        for name in ("stream", "cache", "interpolate_slopes", "attention_window"):
            if settings[name]:
                raise UserError(f"{flag(name)} can't change {self.name}, which transformers runs; drop one of them")

    def check_length(self, length: int) -> None:
        if self.limit and length > self.limit:
            raise UserError(f"{self.name} takes at most {self.limit:,} tokens")

    def labels(self, text: TokenStream) -> dict[str, Any]:
        return {
            "checkpoint": self.name,
            "checkpoint_sha256": self._model.weights_sha256,
            "position": self.kind,
            "variant": printable(self.repository.path.absolute().name),
            "train_length": self.limit or 0,
            "dtype": self.options.dtype,
            **text_provenance(text, len(self.codec.symbols)),
        }

    def batch_tokens(self) -> int:
        words, width = self._model.get_input_embeddings().weight.shape
        return tokens_that_fit(16 * width + 2 * words, self.device, self.dtype)

    def nll(self, inputs: Tensor, target: Tensor) -> Tensor:
        logits = self._logits(inputs, target.size(1))
        rows = max(1, _LOGITS_AT_ONCE // logits.size(2))
        parts = zip(logits.flatten(0, 1).split(rows), target.flatten().split(rows), strict=True)
        return torch.cat([F.nll_loss(log_softmax(part), ids, reduction="none") for part, ids in parts]).view_as(target)

    def log_probs(self, inputs: Tensor, last: int) -> Tensor:
        return log_softmax(self._logits(inputs, last))

    def _logits(self, inputs: Tensor, last: int) -> Tensor:
        model, inputs = self._model, inputs.clone()
        if self.codec.vocabulary.special_ids["needs_start"]:
            inputs[:, 0] = self.codec.start_id
        options = {"logits_to_keep": last} if "logits_to_keep" in inspect.signature(model.forward).parameters else {}
        output = model(input_ids=inputs, attention_mask=torch.ones_like(inputs), use_cache=False, **options)
        return output.logits[:, -last:]


def _sha256(model: nn.Module) -> str:
    """Of the weights in float32, however they are stored."""
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().float().contiguous().numpy().data)
    return digest.hexdigest()


@torch.no_grad()
def _check_is_causal(model: Any, name: str) -> None:
    """`transformers` also opens encoders as causal models. They see their targets, and would score splendidly."""
    first, second = model(input_ids=torch.tensor([[5, 6, 7, 8], [5, 6, 9, 4]])).logits[:, :2]
    if not torch.allclose(first, second, rtol=0, atol=1e-5 * float(first.abs().max())):
        raise UserError(f"{name} sees later tokens, so it has no perplexity; give a causal language model")
