"""From a checkpoint to a network: the plugin's own, upstream `transformer_lm`'s, or the ALiBi authors'."""

import hashlib
import json
from collections.abc import Mapping, MutableSequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from alibi_plugin.checkpoints.flags import decoder_weights, recorded_flags, saved_flags
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.checkpoints.record import (
    RunRecord,
    State,
    check_vocabulary,
    make_record,
    run_record,
    saved_cfg,
    settings,
    tokens_a_step,
    trained_vocabulary,
    updates_of,
)
from alibi_plugin.errors import UserError, check_fairseq
from alibi_plugin.files import written_aside
from alibi_plugin.names import short_name, without_local_paths
from alibi_plugin.network import NetworkConfig, Transformer
from alibi_plugin.network.upstream_weights import network_weights
from alibi_plugin.network.variant import Variant
from alibi_plugin.options import DEFAULT_BACKEND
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
        """`position` says what a checkpoint with an upstream architecture is. `vocabulary` is the data's."""
        digest = hashlib.sha256()
        state = read_checkpoint(path, digest=digest)
        flags = saved_flags(state, path, position)
        if settings(saved_cfg(state), "task").get("output_dictionary_size", -1) >= 0:
            raise UserError(f"{path} was trained with --output-dictionary-size; score it with fairseq-eval-lm")
        trained = trained_vocabulary(state, path) or vocabulary
        if trained is None:
            raise UserError(f"{path} records no dictionary; put its dict.txt beside it, or give the data folder")
        if vocabulary is None or trained.pretrained:  # such a model gets a corpus as text
            vocabulary = trained
        check_vocabulary(state, path, vocabulary)
        trained = trained.completed_by(vocabulary)
        config = NetworkConfig.from_flags(flags, trained.symbols, **trained.special_ids)
        return cls(path, state, config, trained, sha256=digest.hexdigest(), name=short_name(path))

    @property
    def seed(self) -> int | None:
        return settings(saved_cfg(self.state), "common").get("seed")

    @property
    def updates(self) -> int | None:
        return updates_of(self.state) or None

    @property
    def lengths(self) -> list[int]:
        """That it was trained at, in order."""
        return run_record(self.state).lengths

    @property
    def finished(self) -> bool | None:
        """Whether its run has ended, where that is known. Of a best checkpoint, the last one beside it tells."""
        state, last = self.state, self.path.parent / self.path.name.replace("checkpoint_best", "checkpoint_last")
        if last != self.path:
            try:
                state = read_checkpoint(last, verify=False)
            except UserError:
                return None
        record = run_record(state)
        return bool(record.finished) if record.train_text else record.converted.get("finished")

    @property
    def training_sha256(self) -> str | None:
        """Of what `settings_sha256` leaves out. It is apart, so that results of every release can be compared."""
        record = run_record(self.state)
        origin = record.finetuned_from or {}
        subset = settings(saved_cfg(self.state), "dataset").get("train_subset", "train")
        if record.train_text:
            parts = [record.train_text, origin.get("sha256"), tokens_a_step(saved_cfg(self.state), exact=True)]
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
        read = partial(settings, saved_cfg(self.state))
        if not (optimization := read("optimization")) or self.state.get("args") is not None:
            return None
        batch = tokens_a_step(saved_cfg(self.state)) * optimization.pop("update_freq", [1])[0]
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
        return {
            "position": self.config.position,
            "variant": str(Variant.of(self.config)),
            "train_length": self.config.tokens_per_sample,
            "earlier_lengths": self.lengths[:-1],
        }

    @cached_property
    def codec(self) -> TextCodec:
        codec = codec_for(self.vocabulary)
        codec.drops_blank_lines = self.config.document_mask
        return codec

    def network(self, **changes: Any) -> Transformer:
        """In evaluation mode, on the CPU in float32."""
        return network_with(self._config_with(changes), self.state["model"], self.path)

    def build(self, **changes: Any) -> "AlibiLanguageModel":
        """The same as a fairseq model."""
        check_fairseq("a fairseq model")
        from alibi_plugin.models.decoder import AlibiDecoder
        from alibi_plugin.models.model import AlibiLanguageModel

        with torch.random.fork_rng(devices=[]):
            model = AlibiLanguageModel(AlibiDecoder(self._config_with(changes), self.vocabulary.dictionary))
        model.load_state_dict(dict(self.state["model"]))
        model.decoder.make_generation_fast_()
        return model.eval()

    def save_for_plugin(self, destination: Path) -> None:
        """Writes its weights alone, with our architecture and its vocabulary, for scoring and for fine-tuning."""
        if self.state.get("args") is not None:
            raise UserError(f"{self.path} is older than fairseq's config format; resave it with fairseq-train")
        training = self.training_sha256
        if self.averaging:  # such weights are no seed of a model with plain ones
            training = hashlib.sha256(json.dumps([training, self.averaging]).encode()).hexdigest()
        record = RunRecord(
            position_options=self.config.canonical()["position_options"] or {},
            lengths=self.lengths,
            converted={"training_sha256": training, "finished": self.finished},
            tuned_before=run_record(self.state).tuned_before,
        )
        # Our fairseq model supplies its other bookkeeping buffers as it loads.
        versions = {name: value for name, value in self.state["model"].items() if name.endswith(".version")}
        converted = {
            "args": None,
            "cfg": without_local_paths(_plain(self.state["cfg"])) | {"model": recorded_flags(self.config)},
            "model": versions | self.network().state_dict(prefix="decoder."),
            "optimizer_history": self.state.get("optimizer_history", [])[-1:],
            "task_state": make_record(self.vocabulary, record),
            "extra_state": {"train_iterator": {"epoch": 1, "iterations_in_epoch": 0}},
        }
        with written_aside(destination) as aside, aside.open("wb") as file:
            torch.save(converted, file)

    def _config_with(self, changes: dict[str, Any]) -> NetworkConfig:
        return replace(replace(self.config, checkpoint_activations=False, offload_activations=False), **changes)


def network_with(config: NetworkConfig, model_weights: State, source: object) -> Transformer:
    """In evaluation mode, with the weights of a fairseq model. `source` names them in a refusal."""
    with torch.random.fork_rng(devices=[]):  # initial weights are overwritten, so they shouldn't use up seeds
        network = Transformer(config)
    expected = network.state_dict()
    weights = network_weights(decoder_weights(model_weights), expected)
    for name in sorted(weights.keys() | expected.keys()):
        saved, needed = (list(each[name].shape) if name in each else "absent" for each in (weights, expected))
        if saved != needed:
            cause = f"{name} is {saved} in it, and {needed} in the network"
            raise UserError(f"{source} does not fit --position {config.position} ({cause})")
    network.load_state_dict(weights)
    return network.eval()


def save_weights(weights: State, config: NetworkConfig, vocabulary: Vocabulary, path: Path, was_trained: bool) -> None:
    """A network's weights as a checkpoint that no run stands behind."""
    model = {f"decoder.{name}": weight for name, weight in weights.items()} | {"decoder.version": torch.tensor([3.0])}
    task = {"_name": "language_modeling", "tokens_per_sample": config.tokens_per_sample}
    state = {"cfg": {"model": recorded_flags(config), "task": task}, "model": model}
    record = RunRecord(lengths=[config.tokens_per_sample], tuned_before=True) if was_trained else None
    with path.open("wb") as file:
        torch.save(state | {"task_state": make_record(vocabulary, record)}, file)


def _plain(cfg: Any) -> Any:
    """Some versions of fairseq saved OmegaConf's own containers."""
    if isinstance(cfg, Mapping):
        return {key: _plain(value) for key, value in cfg.items()}
    return list(cfg) if isinstance(cfg, MutableSequence) else cfg
