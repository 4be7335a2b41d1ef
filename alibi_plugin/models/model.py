"""The model that fairseq builds, trains and saves."""

from argparse import ArgumentParser
from typing import Any

from fairseq.data import Dictionary
from fairseq.dataclass.utils import gen_parser_from_dataclass
from fairseq.models import FairseqLanguageModel
from fairseq.models.transformer import Embedding
from fairseq.modules import AdaptiveInput
from torch import Tensor, nn

from alibi_plugin.models.config import AlibiConfig, cutoffs, resolve
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.models.output import summed_nll, token_nll


class AlibiLanguageModel(FairseqLanguageModel):
    """Stock `transformer_lm`'s weights under the same names, with a choice of position method."""

    decoder: AlibiDecoder

    @classmethod
    def add_args(cls, parser: ArgumentParser) -> None:
        # Always the base config: where a default is True, fairseq would make its flag switch it *off*.
        gen_parser_from_dataclass(parser, AlibiConfig(), delete_default=True)

    @classmethod
    def build_model(cls, cfg: Any, task: Any) -> "AlibiLanguageModel":
        return cls.from_config(cfg, task.source_dictionary, task.target_dictionary)

    @classmethod
    def from_config(cls, cfg: Any, source: Dictionary, target: Dictionary) -> "AlibiLanguageModel":
        config = resolve(cfg, len(source))
        return cls(AlibiDecoder(config, target, _token_embedding(config, source)))

    def forward(self, src_tokens: Tensor, fused_target: Tensor | None = None, **kwargs: Any) -> Any:
        """Logits and extras as in stock fairseq, or, given (B, T) targets, their summed loss.

        The fused loss runs in here so that DDP and sharding wrappers see it use the output weights.
        """
        if fused_target is None:
            return super().forward(src_tokens, **kwargs)
        features = self.decoder.features(src_tokens)
        scored = fused_target.ne(self.decoder.padding_idx)
        return summed_nll(self.decoder, features[scored], fused_target[scored])

    def target_log_probs(self, tokens: Tensor, target: Tensor) -> Tensor:
        """(B, T), zero at padded targets. Scores for `fairseq-eval-lm` without holding all the logits."""
        scored = target.ne(self.decoder.padding_idx)
        nll = token_nll(self.decoder, self.decoder.features(tokens)[scored], target[scored])
        return nll.new_zeros(target.shape).masked_scatter_(scored, -nll)


def _token_embedding(config: AlibiConfig, dictionary: Dictionary) -> nn.Module:
    if not config.adaptive_input:
        return Embedding(len(dictionary), config.decoder_input_dim, dictionary.pad())
    return AdaptiveInput(
        vocab_size=len(dictionary),
        padding_idx=dictionary.pad(),
        initial_dim=config.decoder_input_dim,
        factor=config.adaptive_input_factor,
        output_dim=config.decoder_embed_dim,
        cutoff=cutoffs(config.adaptive_input_cutoff),
        q_noise=config.quant_noise_pq,
        qn_block_size=config.quant_noise_pq_block_size,
    )
