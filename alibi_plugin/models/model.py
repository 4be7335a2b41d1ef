"""The model that fairseq builds, trains and saves."""

from argparse import SUPPRESS, ArgumentError, ArgumentParser
from contextlib import suppress
from typing import Any

from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.distributed import fsdp_wrap
from fairseq.models import FairseqLanguageModel
from fairseq.modules.quant_noise import quant_noise
from torch import Tensor, nn

from alibi_plugin.errors import UserError, flag
from alibi_plugin.models.config import AlibiConfig, network_config
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.packing import check_marked
from alibi_plugin.text.tokenizers import recorded_tokenizer


class AlibiLanguageModel(FairseqLanguageModel):
    """Stock `transformer_lm`'s weights under the same names, with a choice of position method."""

    decoder: AlibiDecoder

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        # Always the base config: where a default is True, fairseq would make its flag switch it *off*.
        gen_parser_from_dataclass(parser, AlibiConfig(), delete_default=True)
        for name in (name for name, default in vars(NetworkConfig(0)).items() if default is False):
            if name not in ("add_bos_token", "checkpoint_activations", "offload_activations"):
                off = flag(name.removeprefix("no_") if name.startswith("no_") else f"no_{name}")
                with suppress(ArgumentError):  # fairseq may ask twice
                    parser.add_argument(
                        off, dest=name, action="store_false", default=SUPPRESS, help=f"undo {flag(name)}"
                    )

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "AlibiLanguageModel":
        vocabulary = getattr(task, "alibi_vocabulary", None)
        if getattr(cfg, "document_mask", False) and vocabulary:
            check_marked(recorded_tokenizer(vocabulary.files, vocabulary.origin).marks_documents, vocabulary.origin)
        return cls.from_config(cfg, task.source_dictionary, task.target_dictionary)

    @classmethod
    def from_config(cls, cfg: Any, source: Dictionary, target: Dictionary) -> "AlibiLanguageModel":
        decoder = AlibiDecoder(network_config(cfg, source, target), target)
        if cfg.quant_noise_pq > 0:
            _add_quantization_noise(decoder, cfg.quant_noise_pq, cfg.quant_noise_pq_block_size)
        least = 0 if cfg.checkpoint_activations or cfg.offload_activations else cfg.min_params_to_wrap
        decoder.layers = nn.ModuleList(fsdp_wrap(layer, min_num_params=least) for layer in decoder.layers)
        return cls(decoder)

    def forward(self, src_tokens: Tensor, fused_target: Tensor | None = None, **kwargs: Any) -> Any:
        """Logits and extras as in stock fairseq, or, given (B, T) targets, their summed loss.

        The fused loss runs in here so that DDP and sharding wrappers see it use the output weights.
        """
        if fused_target is None:
            return super().forward(src_tokens, **kwargs)
        return self.decoder.loss(src_tokens, fused_target)

    def target_log_probs(self, tokens: Tensor, target: Tensor) -> Tensor:
        """(B, T), zero at padded targets. Scores for `fairseq-eval-lm` without holding all the logits."""
        return -self.decoder.predict(tokens).nll(target)


def _add_quantization_noise(decoder: AlibiDecoder, rate: float, block: int) -> None:
    owners = (decoder.embed_tokens, decoder.quant_noise or nn.Identity(), decoder.layers)
    for linear in (module for owner in owners for module in owner.modules() if isinstance(module, nn.Linear)):
        if linear.in_features % block:
            raise UserError(
                f"--quant-noise-pq-block-size {block} does not divide a layer's {linear.in_features} inputs"
            )
        quant_noise(linear, rate, block)
