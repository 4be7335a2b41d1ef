"""Training computes the right numbers: the adaptive loss, the moving average of the weights, and half precision."""

from argparse import Namespace
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.dataclass import utils as config_utils
from fairseq.models.ema.ema import EMA
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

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


@patch(config_utils, "override_module_args", expects="_override_attr(")
def _bf16_needs_no_tpu(original: Function, args: Namespace) -> Any:
    """Parsing --bf16 switches --tpu on. The plugin loads during that, so this is the first chance to undo it."""
    if getattr(args, "bf16", False) and find_spec("torch_xla") is None:
        args.tpu = False
    return original(args)


@patch(Trainer, "_build_optimizer", expects="optim.FP16Optimizer.build_optimizer")
def _flatten_only_on_gpus(original: Function, self: Any) -> None:
    if self.cfg.common.fp16 and not self.cuda:
        self.cfg.common.fp16_no_flatten_grads = True
    original(self)


@patch(Trainer, "train_step", expects="torch.tensor(0.0).cuda()")
def _survive_overflow_on_cpus(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """fairseq skips an update whose fp16 gradients overflow, but calls `.cuda()` on the way."""
    try:
        return original(self, *args, **kwargs)
    except (AssertionError, RuntimeError) as error:
        if self.cuda or not isinstance(error.__context__, OverflowError):
            raise
        self.zero_grad()
        return None


@patch(FairseqTask, "train_step", expects="torch.cuda.amp.autocast")
def _autocast_on_cpus(
    original: Function, self: Any, sample: Any, model: Any, criterion: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """fairseq's autocast is for CUDA alone, so --amp did nothing on a CPU."""
    if isinstance(optimizer, AMPOptimizer) and not next(model.parameters()).is_cuda:
        criterion = torch.autocast("cpu", torch.bfloat16)(criterion)
    return original(self, sample, model, criterion, optimizer, *args, **kwargs)


@patch(AMPOptimizer, "step", expects="self.scaler.step(self.fp32_optimizer)")
def _unscale_only_once(_: Function, self: Any) -> None:
    """The scaler knows optimizers by identity. fairseq unscales torch's and steps its wrapper, which unscales again."""
    self.scaler.step(self.optimizer)
    self.scaler.update()
