"""Half precision: --bf16 without a TPU, --fp16 and --amp on a CPU, sums and steps of the right size, exact resuming."""

from argparse import Namespace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.nn.functional as F
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.dataclass import utils as config_utils
from fairseq.models import BaseFairseqModel
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.optim.fp16_optimizer import _FP16OptimizerMixin, _MemoryEfficientFP16OptimizerMixin
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from alibi_plugin.compat.patching import Function, mend

_SCALER_COUNTERS = ("_iter", "_last_overflow_iter", "_last_rescale_iter", "_overflows_since_rescale")


@mend(config_utils, "override_module_args", expects="_override_attr(")
def _bf16_needs_no_tpu(original: Function, args: Namespace) -> Any:
    """Parsing --bf16 switches --tpu on. The plugin loads during that, so this is the first chance to undo it."""
    if getattr(args, "bf16", False) and find_spec("torch_xla") is None:
        args.tpu = False
    return original(args)


@mend(BaseFairseqModel, "prepare_for_inference_", expects="self.make_generation_fast_(")
def _infer_in_bf16(original: Function, self: Any, cfg: Any) -> None:
    """The commands accept --bf16 and cast only for --fp16. Without a --path, the config is the training run's."""
    if cfg.common.bf16 and cfg.common_eval.path:
        self.to(torch.bfloat16)
    original(self, cfg)


@mend(Trainer, "_build_optimizer", expects="optim.FP16Optimizer.build_optimizer")
def _flatten_only_on_gpus(original: Function, self: Any) -> None:
    if self.cfg.common.fp16 and not self.cuda:
        self.cfg.common.fp16_no_flatten_grads = True
    original(self)


@mend(Trainer, "train_step", expects="torch.tensor(0.0).cuda()")
def _survive_overflow_on_cpus(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """fairseq skips an update whose fp16 gradients overflow, but calls `.cuda()` on the way."""
    try:
        return original(self, *args, **kwargs)
    except (AssertionError, RuntimeError) as error:
        if self.cuda or not isinstance(error.__context__, OverflowError):
            raise
        self.zero_grad()
        return None


@mend(FairseqTask, "train_step", expects="torch.cuda.amp.autocast")
def _autocast_on_cpus(
    original: Function, self: Any, sample: Any, model: Any, criterion: Any, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """fairseq's autocast is for CUDA alone, so --amp did nothing on a CPU."""
    if isinstance(optimizer, AMPOptimizer) and not next(model.parameters()).is_cuda:
        criterion = torch.autocast("cpu", torch.bfloat16)(criterion)
    return original(self, sample, model, criterion, optimizer, *args, **kwargs)


@mend(AMPOptimizer, "step", expects="self.scaler.step(self.fp32_optimizer)")
def _unscale_only_once(_: Function, self: Any) -> None:
    """The scaler knows optimizers by identity. fairseq unscales torch's and steps its wrapper, which unscales again."""
    self.scaler.step(self.optimizer)
    self.scaler.update()


@mend(AdaptiveLoss, "forward", expects="net_output[0].new(")
def _sum_in_float32(original: Function, self: Any, model: Any, sample: Any, reduce: bool = True) -> Any:
    """A batch's summed loss is beyond float16's range, and bfloat16 would keep three digits of it."""
    if not reduce or next(model.parameters()).element_size() > 2:
        return original(self, model, sample, reduce)
    features, target = model(**sample["net_input"])[0], sample["target"]
    softmaxes = zip(*model.decoder.adaptive_softmax(features, target.flatten()), strict=True)
    summed = partial(F.cross_entropy, ignore_index=self.padding_idx, reduction="sum")
    loss = torch.stack([summed(logits.float(), chosen) for logits, chosen in softmaxes if chosen is not None]).sum()
    counts = {"ntokens": int((target != self.padding_idx).sum()), "nsentences": len(target)}
    size = counts["nsentences" if self.sentence_avg else "ntokens"]
    return loss, size, {"loss": loss.detach(), "sample_size": size, **counts}


def _save_half_precision_state(original: Function, self: Any) -> dict[str, Any]:
    """fairseq saves only the rounded weights and the loss scale, so a resumed run would drift."""
    state = original(self)
    counters = {name: getattr(self.scaler, name) for name in _SCALER_COUNTERS} if self.scaler else {}
    return state | {"exact": {"scaler": counters, "weights": [each.detach() for each in _master_weights(self)]}}


def _load_half_precision_state(original: Function, self: Any, state: dict[str, Any], *args: Any) -> None:
    original(self, {key: value for key, value in state.items() if key != "exact"}, *args)
    exact = state.get("exact", {"scaler": {}, "weights": []})
    if self.scaler:
        vars(self.scaler).update(exact["scaler"])
    weights = _master_weights(self)
    if [each.shape for each in weights] == [each.shape for each in exact["weights"]]:
        for weight, saved in zip(weights, exact["weights"], strict=True):
            weight.data.copy_(saved)


def _master_weights(optimizer: Any) -> list[torch.Tensor]:
    weights = getattr(optimizer, "fp32_params", [])
    return list(weights.values() if isinstance(weights, dict) else weights)


for _optimizer in (_FP16OptimizerMixin, _MemoryEfficientFP16OptimizerMixin):
    mend(_optimizer, "state_dict", expects='state_dict["loss_scale"]')(_save_half_precision_state)
    mend(_optimizer, "load_state_dict", expects='state_dict["loss_scale"]')(_load_half_precision_state)
