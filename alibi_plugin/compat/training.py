"""Training stops early, and with a reason, where fairseq would fail obscurely or carry on."""

from dataclasses import fields
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.distributed import utils as distributed_utils
from fairseq.models.ema.ema import EMA
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq.tasks.language_modeling import LanguageModelingTask
from fairseq.trainer import Trainer

from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.errors import UserError, first_line, out_of_memory_advice
from alibi_plugin.network import NetworkConfig, Transformer

_BATCH_SETTINGS = "--max-tokens (and raise --update-freq to match), or add --checkpoint-activations"


@mend(TransformerLanguageModel, "build_model", expects="assert args.adaptive_input")
def _name_the_bad_setting(original: Function, cls: type, args: Any, task: Any) -> Any:
    """Our network has the same settings, and says what is wrong with them."""
    try:
        return original(cls, args, task)
    except Exception as error:  # an assertion, a negative size, a cut-off that is no number, a missing package…
        flags = {each.name: getattr(args, each.name, None) for each in fields(NetworkConfig)}
        NetworkConfig.from_flags(flags, task.source_dictionary.symbols)
        raise UserError(f"fairseq can't build this model ({first_line(error)}); check the model's flags") from error


def is_training(main: Function) -> bool:
    """Whether that is `fairseq-train`'s, perhaps inside one of our `partial(wrapper, main)`."""
    if isinstance(main, partial) and main.args:
        return is_training(main.args[0])
    return Path(getattr(main, "__globals__", {}).get("__file__", "")).parts[-2:] == ("fairseq_cli", "train.py")


@mend(distributed_utils, "call_main", expects="main(cfg, **kwargs)")
def _name_the_missing_flag(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    """Not when the flags are parsed, since a program may want them only to build a model."""
    if is_training(main):
        check_needed_flags(cfg)
    return original(cfg, main, **kwargs)


def check_needed_flags(cfg: Any) -> None:
    if not (cfg.dataset.max_tokens or cfg.dataset.batch_size):
        raise UserError("training needs a batch size; add --max-tokens or --batch-size")
    if not cfg.optimizer:
        raise UserError("training needs an optimizer; add one, such as --optimizer adam")


@mend(Trainer, "__init__", expects="self._criterion = criterion")
def _check_setup(original: Function, self: Any, *args: Any, **kwargs: Any) -> None:
    original(self, *args, **kwargs)
    model, criterion = self.get_model(), self.get_criterion()
    if self.cfg.common.tensorboard_logdir and not (find_spec("tensorboard") or find_spec("tensorboardX")):
        raise UserError("--tensorboard-logdir would write nothing; run: pip install tensorboard")
    if self.cfg.distributed_training.zero_sharding != "none" and not find_spec("fairscale"):
        raise UserError("--zero-sharding needs fairscale; run: pip install fairscale")
    if self.cfg.checkpoint.write_checkpoints_asynchronously:
        raise UserError("--write-checkpoints-asynchronously can leave half a checkpoint; remove it")
    adaptive = getattr(getattr(model, "decoder", None), "adaptive_softmax", None) is not None
    if adaptive and type(criterion) is CrossEntropyCriterion:
        raise UserError("cross_entropy can't train an adaptive softmax; use --criterion fused_cross_entropy")
    stock_adaptive = adaptive and not isinstance(model.decoder, Transformer)
    if stock_adaptive and isinstance(criterion, LabelSmoothedCrossEntropyCriterion):
        raise UserError("label smoothing can't train fairseq's own adaptive softmax; use --criterion adaptive_loss")
    if isinstance(criterion, AdaptiveLoss) and getattr(getattr(model, "decoder", None), "pointer", None) is not None:
        raise UserError(
            "adaptive_loss would bypass --pointer and leave it untrained; use --criterion fused_cross_entropy"
        )
    if isinstance(criterion, AdaptiveLoss) and not adaptive:
        raise UserError("--criterion adaptive_loss needs --adaptive-softmax-cutoff; add that, or use cross_entropy")


@mend(Trainer, "get_train_iterator", expects="self.task.get_batch_iterator(")
def _batch_validation_first(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    """A sample that is too long would otherwise end the run after its first epoch, and before its first save."""
    iterator = original(self, *args, **kwargs)
    if not (self.cfg.dataset.disable_validation or self.get_num_updates()):
        for subset in self.task.datasets.keys() & self.cfg.dataset.valid_subset.split(","):
            self.get_valid_iterator(subset, disable_iterator_cache=True)
    return iterator


@mend(Trainer, "train_step", expects="attempting to recover from OOM")
def _stop_instead_of_skipping(original: Function, self: Any, samples: Any, raise_oom: bool = True) -> Any:
    """fairseq drops each batch that runs out of memory, which quietly changes the training data."""
    try:
        with out_of_memory_advice(_BATCH_SETTINGS):
            return original(self, samples, raise_oom=True)
    except FloatingPointError as error:
        raise UserError(
            f"training diverged at update {self.get_num_updates() + 1} ({first_line(error).rstrip('.')}); "
            "lower --lr, or set --clip-norm, and resume from the last checkpoint"
        ) from error


@mend(LanguageModelingTask, "valid_step", expects="criterion(model, sample)")
def _check_validation_loss(original: Function, *args: Any, **kwargs: Any) -> Any:
    """A NaN compares as neither better nor worse, and so would spoil checkpoint_best.pt."""
    with out_of_memory_advice("--max-tokens-valid"):
        loss, sample_size, log = original(*args, **kwargs)
    if not torch.isfinite(loss).all():
        raise UserError("the validation loss is not finite; lower --lr, or use --bf16 instead of --fp16")
    return loss, sample_size, log


@mend(EMA, "restore", expects="strict=False")
def _keep_version_keys(original: Function, self: Any, state_dict: Any, *args: Any, **kwargs: Any) -> None:
    """Without them the adaptive softmax refuses to load, and a decoder drops its final norm."""
    versions = {name: value for name, value in self.model.state_dict().items() if "version" in name}
    original(self, versions | state_dict, *args, **kwargs)
