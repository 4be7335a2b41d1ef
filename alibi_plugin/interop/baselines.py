"""A causal model of `transformers`, by name or folder, standing in for a checkpoint so that it can be scored."""

import hashlib
import inspect
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.errors import UserError, first_line, import_extra
from alibi_plugin.files import printable
from alibi_plugin.names import short_name
from alibi_plugin.network import NetworkConfig, Prediction, Transformer
from alibi_plugin.network.loss import log_softmax
from alibi_plugin.text.hf_tokenizer import PretrainedTokenizer, whole_text_vocabulary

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

    def load(self, kind: str, **options: Any) -> Any:
        """With one of the library's Auto classes."""
        with quiet_transformers() as transformers:
            try:
                settings, _ = transformers.PreTrainedConfig.get_config_dict(str(self.path))
                if settings.get("model_type") == "mpt" and not self.trusts_code:
                    options["config"] = transformers.MptConfig.from_dict(_with_strict_types(settings))
                    if kind == "AutoConfig":
                        return options["config"]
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
        return PretrainedTokenizer(
            saved.encode(), start, unknown, tokenizer.eos_token, bool(tokenizer.split_special_tokens)
        )

    def added_bos(self) -> int | None:
        """If the tokenizer itself puts it before every text."""
        tokenizer = self.load("AutoTokenizer")
        return tokenizer.bos_token_id if tokenizer("").input_ids[:1] == [tokenizer.bos_token_id] else None

    def _why_not(self, error: Exception) -> str:
        if "trust_remote_code" in str(error):
            remedy = "if you trust it, `eval` and `context` take --trust-remote-code"
            return f"{self.path} has code of its own, so it can't be converted; {remedy}"
        cause = " ".join(str(error).split())[:200] or first_line(error)
        if self.path.exists():
            return f"transformers can't open {self.path} as a causal language model ({cause}); check the folder"
        return f"{self.path} is not a file, nor a causal model that the Hub gives ({cause}); check the path or name"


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


@dataclass(frozen=True)
class Pretrained(Checkpoint):
    """Its `config` gives only sizes, and the shortest of the default lengths."""

    repository: Repository
    kind: str
    limit: int | None

    @classmethod
    def of(cls, repository: Repository, shortest: int | None = None) -> "Pretrained":
        path = repository.path
        if getattr(getattr(repository.load("AutoConfig"), "attn_config", None), "alibi_bias_max", 8) != 8:
            raise UserError(f"transformers ignores the alibi_bias_max of {path}; `convert` it, and score that")
        model = repository.model()
        tokenizer = repository.tokenizer()
        size, settings = _checked_vocabulary_size(model, path), model.config.get_text_config()
        limit = getattr(settings, "max_position_embeddings", None) or getattr(settings, "max_seq_len", None)
        vocabulary = whole_text_vocabulary(tokenizer, size, str(path))
        shortest = shortest or (max(1, limit // 16) if limit else _DEFAULT_SHORTEST)
        held = 16 * model.get_input_embeddings().weight.size(1) + 2 * size  # for each token, which sizes the batches
        config = NetworkConfig(
            len(vocabulary.symbols),
            tokens_per_sample=shortest,
            decoder_ffn_embed_dim=held,
            position="none",
            **vocabulary.special_ids,
        )
        return cls(
            path,
            {"cfg": {}},
            config,
            vocabulary,
            _sha256(model),
            repository,
            model.config.model_type,
            limit,
            name=short_name(path),
        )

    @property
    def labels(self) -> dict[str, Any]:
        return {"position": self.kind, "variant": printable(self.path.absolute().name), "train_length": self.limit or 0}

    def network(self, **changes: Any) -> Transformer:
        if changes.get("attention_window"):
            raise UserError(f"--attention-window can't change {self.path}, which transformers runs; drop it")
        return _Borrowed(self)


def _sha256(model: nn.Module) -> str:
    """Of the weights in float32, however they are stored."""
    digest = hashlib.sha256()
    for _, weight in sorted(model.named_parameters()):
        digest.update(weight.detach().float().contiguous().numpy().data)
    return digest.hexdigest()


@torch.inference_mode()
def _checked_vocabulary_size(model: Any, path: Path) -> int:
    """`transformers` also opens encoders as causal models. They see their targets, and would score splendidly."""
    first, second = model(input_ids=torch.tensor([[5, 6, 7, 8], [5, 6, 9, 4]])).logits[:, :2]
    if not torch.allclose(first, second, rtol=0, atol=1e-5 * float(first.abs().max())):
        raise UserError(f"{path} sees later tokens, so it has no perplexity; give a causal language model")
    return first.size(-1)


class _Borrowed(Transformer):
    """Answers as our network does."""

    def __init__(self, source: Pretrained) -> None:
        nn.Module.__init__(self)
        self.config, self.source, self.neural_cache = source.config, source, None
        self.model, self.embed_positions = source.repository.model(), source.config.new_position()
        self._bos = source.repository.added_bos() if source.kind != "alibi_lm" else None
        self._keeps_some = "logits_to_keep" in inspect.signature(self.model.forward).parameters

    def to(self, *args: Any, **kwargs: Any) -> "_Borrowed":
        """Only `from_pretrained` knows which values must stay in float32, such as a rotation's speeds."""
        if (dtype := torch.empty(0).to(*args, **kwargs).dtype) != self.dtype:
            if self.source.kind == "bloom" and dtype.itemsize < 4:  # it rounds slope × position, not × distance
                raise UserError(
                    f"transformers garbles BLOOM's bias in half precision; use float32, or `convert` {self.source.path}"
                )
            self.model = self.source.repository.model(dtype)
        return super().to(torch.empty(0, device=self.device).to(*args, **kwargs).device)

    def predict(self, tokens: Tensor, state: Any = None, last: int | None = None, *_: Any, **__: Any) -> Prediction:
        last, inputs = last or tokens.size(1), tokens.clone()
        if self._bos is not None:  # such a model has never seen an input without it
            inputs[:, 0] = self._bos
        options = {"use_cache": False} | ({"logits_to_keep": last} if self._keeps_some else {})
        logits = self.model(input_ids=inputs, attention_mask=torch.ones_like(inputs), **options).logits
        return _Logits(logits[:, -last:], log_softmax, self._choices)

    def check_length(self, length: int) -> None:
        if self.source.limit and length > self.source.limit:
            raise UserError(f"{self.source.name} takes at most {self.source.limit:,} tokens")


@dataclass(frozen=True, kw_only=True)
class _Logits(Prediction):
    def nll(self, target: Tensor) -> Tensor:
        rows = max(1, _LOGITS_AT_ONCE // self.features.size(2))
        theirs = target.flatten()
        parts = zip(self.features.flatten(0, 1).split(rows), theirs.split(rows), strict=True)
        nll = torch.cat([F.nll_loss(log_softmax(logits), ids, reduction="none") for logits, ids in parts])
        return nll.view_as(target)
