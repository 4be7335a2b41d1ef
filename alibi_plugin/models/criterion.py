"""`--criterion fused_cross_entropy`."""

from typing import Any

from fairseq.criterions import register_criterion
from fairseq.criterions.cross_entropy import CrossEntropyCriterion, CrossEntropyCriterionConfig
from torch import Tensor, nn

from alibi_plugin.errors import UserError
from alibi_plugin.models.decoder import AlibiDecoder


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
