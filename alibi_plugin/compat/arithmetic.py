"""The adaptive loss counts every word, and the moving average of the weights moves each weight once."""

from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.models.ema.ema import EMA

from alibi_plugin.compat.patching import Function, Overlay, patch


@patch(AdaptiveLoss, "forward", expects="ignore_index=self.padding_idx")
def _count_every_word(original: Function, self: Any, model: Any, sample: Any, reduce: bool = True) -> Any:
    """fairseq takes the second word of each band for padding, and sums in a precision that may be too narrow."""
    if not reduce:
        return original(self, model, sample, reduce)
    output = model(**sample["net_input"])
    target = model.get_targets(sample, output)
    (head, frequent), *bands = zip(*model.decoder.adaptive_softmax(output[0], target.flatten()), strict=True)
    loss = F.cross_entropy(head.float(), frequent, ignore_index=self.padding_idx, reduction="sum")
    for logits, rare in bands:
        if rare is not None:
            loss = loss + F.cross_entropy(logits.float(), rare, reduction="sum")
    counts = {"ntokens": int((target != self.padding_idx).sum()), "nsentences": len(target)}
    size = counts["nsentences" if self.sentence_avg else "ntokens"]
    return loss, size, {"loss": loss.detach(), "sample_size": size, **counts}


@patch(EMA, "_step_internal", expects="new_model.state_dict().items()")
def _average_each_weight_once(original: Function, self: Any, new_model: Any, updates: int | None = None) -> None:
    """Tied weights have two names and one average. Whole numbers, such as counts, have none."""
    averages = self.fp32_params if self.config.ema_fp32 else self.model.state_dict()
    weights, seen = {}, set()
    for name, weight in new_model.state_dict().items():
        average = averages.get(name, weight)
        if torch.is_tensor(weight) and weight.is_floating_point() and average.data_ptr() not in seen:
            weights[name] = weight
            seen.add(average.data_ptr())
    original(self, Overlay(new_model, state_dict=lambda: weights), updates)


@patch(EMA, "restore", expects="strict=False")
def _keep_version_keys(original: Function, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    """Without them the adaptive softmax refuses to load, and a decoder drops its final norm."""
    versions = {name: value for name, value in self.model.state_dict().items() if "version" in name}
    original(self, versions | state_dict, *args, **kwargs)
