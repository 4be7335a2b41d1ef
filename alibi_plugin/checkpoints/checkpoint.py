"""From a checkpoint to a network: the plugin's own, stock `transformer_lm`'s, or the ALiBi authors'."""

import hashlib
import json
from argparse import Namespace
from collections.abc import Iterator, Mapping, MutableSequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from alibi_plugin.checkpoints import reading
from alibi_plugin.checkpoints.reading import State
from alibi_plugin.checkpoints.record import RunRecord
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import sha256, written_aside
from alibi_plugin.names import short_name, without_local_paths
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.config import ARCHITECTURE, FLAGS
from alibi_plugin.network.upstream_weights import network_weights, predates_final_norm
from alibi_plugin.network.variant import Variant
from alibi_plugin.options import DEFAULT_BACKEND, flag
from alibi_plugin.positions import position_class
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.hf_tokenizer import codec_for
from alibi_plugin.text.vocabulary import DICTIONARY, Vocabulary

if TYPE_CHECKING:
    from alibi_plugin.models.model import AlibiLanguageModel

# The settings of release 0.1. Later ones enter the hash only where they are not at their default, so old hashes hold.
_ALWAYS_HASHED = """
    tokens_per_sample max_target_positions add_bos_token decoder_layers decoder_embed_dim decoder_ffn_embed_dim
    decoder_attention_heads kv_heads qk_norm key_shift gated_ffn activation_fn norm norm_epsilon clip_qkv post_norm
    no_decoder_final_norm position position_options alibi_slopes alibi_trainable_slopes attention_window
    attention_backend document_mask scalable_softmax pointer decoder_input_dim decoder_output_dim no_scale_embedding
    layernorm_embedding share_decoder_input_output_embed adaptive_input adaptive_input_cutoff adaptive_input_factor
    adaptive_softmax_cutoff adaptive_softmax_factor tie_adaptive_weights tie_adaptive_proj dropout attention_dropout
    activation_dropout adaptive_softmax_dropout decoder_layerdrop quant_noise_pq checkpoint_activations
    offload_activations
""".split()  # noqa: SIM905
_NOT_IN_THE_NETWORK = ("base_layers", "character_embeddings")


@dataclass(frozen=True)
class Checkpoint:
    """A checked checkpoint whose weights are still on disk."""

    path: Path
    state: State
    config: NetworkConfig
    vocabulary: Vocabulary
    sha256: str  # of the file as it was opened, which a run in progress may since have replaced
    name: str = field(default="", kw_only=True)  # in results
    averaging: tuple[str, ...] = field(default=(), kw_only=True)  # how its weights were made from the file's

    @classmethod
    def open(cls, path: Path, position: str | None = None, vocabulary: Vocabulary | None = None) -> "Checkpoint":
        """`position` says what a checkpoint with a stock architecture is. `vocabulary` is the data's."""
        state = reading.read_checkpoint(path)
        flags = model_flags(state, path, position)
        if reading.settings(state, "task").get("output_dictionary_size", -1) >= 0:
            raise UserError(f"{path} was trained with --output-dictionary-size; score it with fairseq-eval-lm")
        trained = reading.trained_vocabulary(state, path) or vocabulary
        if trained is None:
            raise UserError(f"{path} records no dictionary; put its dict.txt beside it, or give the data folder")
        vocabulary = None if trained.pretrained else vocabulary  # such a model gets a corpus as text
        reading.check_vocabulary(state, path, vocabulary or trained)
        if vocabulary is not None:
            trained = trained.completed_by(vocabulary)
        return cls(
            path,
            state,
            NetworkConfig.from_flags(flags, trained.symbols, **trained.special_ids),
            trained,
            sha256(path),
            name=short_name(path),
        )

    @property
    def seed(self) -> int | None:
        return reading.settings(self.state, "common").get("seed")

    @property
    def updates(self) -> int | None:
        return reading.updates_of(self.state) if self.state.get("optimizer_history") else None

    @property
    def lengths(self) -> list[int]:
        """That it was trained at, in order."""
        return reading.run_record(self.state).lengths

    @property
    def finished(self) -> bool | None:
        """Whether its run has ended, where that is known. Of a best checkpoint, the last one beside it tells."""
        state, last = self.state, self.path.parent / self.path.name.replace("checkpoint_best", "checkpoint_last")
        if last != self.path:
            try:
                state = reading.read_checkpoint(last, verify=False)
            except UserError:
                return None
        record = reading.run_record(state)
        return bool(record.finished) if record.train_text else record.converted.get("finished")

    @property
    def training_sha256(self) -> str | None:
        """Of what `settings_sha256` leaves out. It is apart, so that results of every release can be compared."""
        record = reading.run_record(self.state)
        origin = record.finetuned_from or {}
        subset = reading.settings(self.state, "dataset").get("train_subset", "train")
        if record.train_text:
            parts = [record.train_text, origin.get("sha256"), reading.tokens_a_step(self.state, exact=True)]
        elif record.converted:
            return record.converted.get("training_sha256")
        elif subset != "train" or origin:
            parts = [subset, origin.get("name")]
        else:
            return None
        return hashlib.sha256(json.dumps(parts).encode()).hexdigest()

    @property
    def settings_sha256(self) -> str | None:
        """The same for runs that differ only in their seed, or in how the work was shared out."""
        read = partial(reading.settings, self.state)
        if not (optimization := read("optimization")) or self.state.get("args") is not None:
            return None
        batch = reading.tokens_a_step(self.state) * optimization.pop("update_freq", [1])[0]
        network = self._config_with({"attention_backend": DEFAULT_BACKEND}).canonical()
        defaults = NetworkConfig(0).canonical()
        network = {name: value for name, value in network.items() if name in _ALWAYS_HASHED or value != defaults[name]}
        data = [Path(read("task").get("data") or "").name, read("task").get("sample_break_mode")]
        precision = [read("common").get(name) for name in ("fp16", "bf16", "amp")]
        parts = [network, optimization, batch, data, precision, bool(read("checkpoint").get("finetune_from_model"))]
        parts += map(read, ("optimizer", "lr_scheduler", "criterion"))
        parts += self.lengths[:-1]
        text = json.dumps(parts, sort_keys=True, default=str).encode()
        return hashlib.sha256(text + self.vocabulary.files[DICTIONARY]).hexdigest()

    @property
    def labels(self) -> dict[str, Any]:
        """What results say of the model."""
        config, variant = self.config, str(Variant.of(self.config))
        lengths = {"train_length": config.tokens_per_sample, "earlier_lengths": self.lengths[:-1]}
        return {"position": config.position, "variant": variant, **lengths}

    @cached_property
    def codec(self) -> TextCodec:
        codec = codec_for(self.vocabulary)
        codec.drops_blank_lines = self.config.document_mask
        return codec

    def network(self, **changes: Any) -> Transformer:
        """In evaluation mode, on the CPU in float32."""
        with self._loading():
            network = Transformer(self._config_with(changes))
            network.load_state_dict(network_weights(_decoder_weights(self.state), network.state_dict()))
        return network.eval()

    def build(self, **changes: Any) -> "AlibiLanguageModel":
        """The same as a fairseq model."""
        from alibi_plugin.models.decoder import AlibiDecoder
        from alibi_plugin.models.model import AlibiLanguageModel

        with self._loading():
            model = AlibiLanguageModel(AlibiDecoder(self._config_with(changes), self.vocabulary.dictionary))
            model.load_state_dict(dict(self.state["model"]))
        model.decoder.make_generation_fast_()
        return model.eval()

    def save_for_plugin(self, destination: Path) -> None:
        """Writes its weights alone, with our architecture and its vocabulary, for scoring and for fine-tuning."""
        if self.state.get("args") is not None:
            raise UserError(f"{self.path} is older than fairseq's config format; resave it with fairseq-train")
        options, place = self.config.canonical()["position_options"], {"epoch": 1, "iterations_in_epoch": 0}
        training = self.training_sha256
        if self.averaging:  # such weights are no seed of a model with plain ones
            training = hashlib.sha256(json.dumps([training, self.averaging]).encode()).hexdigest()
        run = {"training_sha256": training, "finished": self.finished}
        converted = {
            "args": None,
            "cfg": without_local_paths(_plain(self.state["cfg"])) | {"model": recorded_flags(self.config)},
            "model": self.build().state_dict(),
            "optimizer_history": self.state.get("optimizer_history", [])[-1:],
            "task_state": reading.make_record(self.vocabulary, RunRecord(options or {}, self.lengths, converted=run)),
            "extra_state": {"train_iterator": place},
        }
        with written_aside(destination) as aside, aside.open("wb") as file:
            torch.save(converted, file)

    def _config_with(self, changes: dict[str, Any]) -> NetworkConfig:
        return replace(replace(self.config, checkpoint_activations=False, offload_activations=False), **changes)

    @contextmanager
    def _loading(self) -> Iterator[None]:
        try:
            with torch.random.fork_rng(devices=[]):  # initial weights are overwritten, so they shouldn't use up seeds
                yield
        except RuntimeError as error:
            if "state_dict" not in str(error):
                raise
            cause = first_line(RuntimeError(str(error).partition("\n")[2] or error))[:200]
            raise UserError(f"{self.path} does not fit --position {self.config.position} ({cause})") from None


def _plain(cfg: Any) -> Any:
    """Some versions of fairseq saved OmegaConf's own containers."""
    if isinstance(cfg, Mapping):
        return {key: _plain(value) for key, value in cfg.items()}
    return list(cfg) if isinstance(cfg, MutableSequence) else cfg


def recorded_flags(config: NetworkConfig) -> dict[str, Any]:
    """As a checkpoint's model settings."""
    return {name: getattr(config, name) for name in FLAGS} | {"_name": ARCHITECTURE}


def model_flags(state: State, path: Path, position: str | None = None) -> dict[str, Any]:
    """What `NetworkConfig.from_flags` needs to build the network that these weights belong to."""
    model, task = (reading.settings(state, section) for section in ("model", "task"))
    name = str(model.get("_name"))
    if position is not None:
        position_class(position)
    flags = {key: value for key, value in model.items() if value is not None and not str(value).startswith("${")}
    flags = {key: task.get(key) for key in ("tokens_per_sample", "add_bos_token", "max_target_positions")} | flags
    if not (name.startswith(ARCHITECTURE) and "position" in flags):
        flags = _from_stock(flags, path, name) | _stock_position(state, path, position)
    elif position not in (None, flags["position"]):
        raise UserError(f"{path} was trained with --position {flags['position']}; drop --position {position}")
    if not (weights := _decoder_weights(state)):  # a command's settings, and not a checkpoint's
        return flags
    # A run with --decoder-layers-to-keep records the layers that it started from.
    flags["decoder_layers"] = len({key.split(".")[1] for key in weights if key.startswith("layers.")})
    return flags | ({"no_decoder_final_norm": True} if predates_final_norm(weights) else {})


def _decoder_weights(state: State) -> dict[str, torch.Tensor]:
    return {name.removeprefix("decoder."): value for name, value in state["model"].items()}


def _from_stock(flags: dict[str, Any], path: Path, name: str) -> dict[str, Any]:
    """With the defaults that fairseq fills in when it loads such a model."""
    from fairseq.models import ARCH_CONFIG_REGISTRY, ARCH_MODEL_NAME_REGISTRY

    if ARCH_MODEL_NAME_REGISTRY.get(name) != "transformer_lm":
        raise UserError(f"{path} holds a {name} model; only transformer_lm and {ARCHITECTURE} can be used")
    ARCH_CONFIG_REGISTRY[name](stock := Namespace(**flags))
    for option in _NOT_IN_THE_NETWORK:
        if getattr(stock, option, None):
            raise UserError(f"{path} was trained with {flag(option)}; score it with fairseq-eval-lm")
    return vars(stock) | {"post_norm": not getattr(stock, "decoder_normalize_before", False)}


def _stock_position(state: State, path: Path, position: str | None) -> dict[str, Any]:
    recorded = reading.stock_position(reading.settings(state, "model"))
    if reading.is_from_authors_fork(state):
        if position is None:
            raise UserError(
                f"{path} comes from the ALiBi authors' code, which does not record the position method; "
                "pass --position alibi (or sinusoidal for their baseline)"
            )
    elif position not in (None, recorded) and not reading.may_hide_its_position(state):
        raise UserError(f"{path} was trained with {recorded} positions; drop --position {position}")
    position = position or recorded
    return {"position": position} | (
        {} if position_class(position).learns_embeddings else {"max_target_positions": None}
    )
