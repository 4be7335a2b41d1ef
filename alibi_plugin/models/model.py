"""The model that fairseq builds, trains and saves, with its named sizes and its criterion."""

from argparse import SUPPRESS, ArgumentError, ArgumentParser
from contextlib import suppress
from dataclasses import field, make_dataclass
from typing import Any

from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig
from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.distributed import fsdp_wrap
from fairseq.models import FairseqLanguageModel, register_model
from fairseq.modules.quant_noise import quant_noise
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.models.flags import AlibiFlags, network_config
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE as BASE_NAME
from alibi_plugin.network.config import CHANGEABLE
from alibi_plugin.network.packing import check_marked
from alibi_plugin.options import flag
from alibi_plugin.text.hf_tokenizer import codec_for


class AlibiLanguageModel(FairseqLanguageModel):
    """Upstream `transformer_lm`'s weights under the same names, with a choice of position method."""

    decoder: AlibiDecoder

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        # Always the base config: where a default is True, fairseq would make its flag switch it *off*.
        gen_parser_from_dataclass(parser, AlibiFlags(), delete_default=True)
        for name in (name for name, default in vars(NetworkConfig(0)).items() if default is False):
            if name not in (*CHANGEABLE, "add_bos_token", "needs_start"):
                off = flag(name.removeprefix("no_") if name.startswith("no_") else f"no_{name}")
                with suppress(ArgumentError):  # fairseq may ask twice
                    parser.add_argument(
                        off, dest=name, action="store_false", default=SUPPRESS, help=f"undo {flag(name)}"
                    )

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "AlibiLanguageModel":
        vocabulary = getattr(task, "alibi_vocabulary", None)
        if getattr(cfg, "document_mask", False) and vocabulary:
            check_marked(codec_for(vocabulary).tokenizer.marks_documents, vocabulary.origin)
        return cls.from_config(cfg, task.source_dictionary, task.target_dictionary)

    @classmethod
    def from_config(cls, cfg: Any, source: Dictionary, target: Dictionary) -> "AlibiLanguageModel":
        decoder = AlibiDecoder(network_config(cfg, source, target), target)
        if cfg.quant_noise_pq > 0:
            _add_quantization_noise(decoder, cfg.quant_noise_pq, cfg.quant_noise_pq_block_size)
        least = 0 if cfg.checkpoint_activations or cfg.offload_activations else cfg.min_params_to_wrap
        decoder.layers = nn.ModuleList(fsdp_wrap(layer, min_num_params=least) for layer in decoder.layers)
        return cls(decoder)

    def target_log_probs(self, tokens: Tensor, target: Tensor) -> Tensor:
        """(B, T), zero at padded targets. Scores for `fairseq-eval-lm` without holding all the logits."""
        return -self.decoder.predict(self.decoder.as_window(tokens)).nll(target)


def _add_quantization_noise(decoder: AlibiDecoder, rate: float, block: int) -> None:
    owners = (decoder.embed_tokens, decoder.quant_noise or nn.Identity(), decoder.layers)
    for linear in (module for owner in owners for module in owner.modules() if isinstance(module, nn.Linear)):
        if linear.in_features % block:
            raise UserError(
                f"--quant-noise-pq-block-size {block} does not divide a layer's {linear.in_features} inputs"
            )
        quant_noise(linear, rate, block)


def _sizes(layers: int, width: int, heads: int, feed_forward: int) -> dict[str, Any]:
    return {
        "decoder_layers": layers,
        "decoder_embed_dim": width,
        "decoder_attention_heads": heads,
        "decoder_ffn_embed_dim": feed_forward,
    }


_TIED = {"share_decoder_input_output_embed": True}
_ADAPTIVE = {
    "adaptive_input": True,
    "adaptive_input_cutoff": "20000,60000",
    "adaptive_softmax_cutoff": "20000,60000",
    "adaptive_softmax_dropout": 0.2,
    "tie_adaptive_weights": True,
    "tie_adaptive_proj": True,
}
_WIKI103_DROPOUT = {"dropout": 0.3, "attention_dropout": 0.1, "activation_dropout": 0.1}

ARCHITECTURES: dict[str, dict[str, Any]] = {
    BASE_NAME: {},
    f"{BASE_NAME}_tiny": _sizes(2, 128, 8, 512),
    f"{BASE_NAME}_wiki103": _sizes(16, 1024, 8, 4096) | _ADAPTIVE | _WIKI103_DROPOUT | {"no_decoder_final_norm": True},
    f"{BASE_NAME}_bookcorpus": _sizes(16, 1024, 8, 4096) | _TIED,
    f"{BASE_NAME}_125m": _sizes(12, 768, 12, 2048) | _TIED,
    f"{BASE_NAME}_1_3b": _sizes(25, 2048, 16, 8192) | _TIED,
}


def _register(name: str, defaults: dict[str, Any]) -> None:
    """As a model with its own config, since `fairseq-hydra-train` would ignore a function that sets defaults."""
    inherited = AlibiFlags.__dataclass_fields__
    overrides = [(key, inherited[key].type, field(default=value)) for key, value in defaults.items()]
    config = make_dataclass(f"{name}_config", overrides, bases=(AlibiFlags,))
    # fairseq keeps the config on the class, so each name needs a class of its own.
    model = type(AlibiLanguageModel.__name__, (AlibiLanguageModel,), {}) if defaults else AlibiLanguageModel
    register_model(name, dataclass=config)(model)


for _name, _defaults in ARCHITECTURES.items():
    _register(_name, _defaults)


@register_criterion("fused_cross_entropy", dataclass=CrossEntropyCriterionConfig)
class FusedCrossEntropy(CrossEntropyCriterion):
    """The loss and gradients of `cross_entropy`, for plain and adaptive softmax, without all the logits."""

    def forward(
        self, model: nn.Module, sample: dict[str, Any], reduce: bool = True
    ) -> tuple[Tensor, int, dict[str, Any]]:
        if not isinstance(getattr(model, "decoder", None), AlibiDecoder):
            raise UserError("fused_cross_entropy needs an --arch transformer_lm_alibi*; use cross_entropy here")
        if not reduce:
            return super().forward(model, sample, reduce)
        loss = model(**sample["net_input"], target=sample["target"])
        counts = {"ntokens": sample["ntokens"], "nsentences": len(sample["target"])}
        size = counts["nsentences" if self.sentence_avg else "ntokens"]
        return loss, size, {"loss": loss.detach(), "sample_size": size, **counts}
