"""Half precision: --bf16 without a TPU, --fp16 and --amp on a CPU, and steps of the right size."""

from argparse import Namespace
from importlib.util import find_spec
from typing import Any

import torch
from fairseq.dataclass import utils as config_utils
from fairseq.models import BaseFairseqModel
from fairseq.optim.amp_optimizer import AMPOptimizer
from fairseq.tasks import FairseqTask
from fairseq.trainer import Trainer

from alibi_plugin.compat.patching import Function, patch


@patch(config_utils, "override_module_args", expects="_override_attr(")
def _bf16_needs_no_tpu(original: Function, args: Namespace) -> Any:
    """Parsing --bf16 switches --tpu on. The plugin loads during that, so this is the first chance to undo it."""
    if getattr(args, "bf16", False) and find_spec("torch_xla") is None:
        args.tpu = False
    return original(args)


@patch(BaseFairseqModel, "prepare_for_inference_", expects="self.make_generation_fast_(")
def _infer_in_bf16(original: Function, self: Any, cfg: Any) -> None:
    """The commands accept --bf16 and cast only for --fp16. Without a --path, the config is the training run's."""
    if cfg.common.bf16 and cfg.common_eval.path:
        self.to(torch.bfloat16)
    original(self, cfg)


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
