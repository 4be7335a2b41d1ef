"""What would fail at a later update, a validation or a save is refused before the first update."""

import os
import re
import traceback
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.logging import metrics

from alibi_plugin.checkpoints.flags import upstream_position
from alibi_plugin.checkpoints.record import settings
from alibi_plugin.compat.flags import RANGES, enforce
from alibi_plugin.compat.parsing import our_architecture_for
from alibi_plugin.devices import check_gpus
from alibi_plugin.errors import UserError, first_line
from alibi_plugin.files import check_writable
from alibi_plugin.network import Transformer
from alibi_plugin.options import flag
from alibi_plugin.training.muon import check_whole_matrices
from alibi_plugin.training.optimizer import try_optimizer_and_schedule
from alibi_plugin.training.validation import valid_lengths

_SECTIONS = "common dataset optimization checkpoint ema distributed_training optimizer lr_scheduler"


@contextmanager
def fairseqs_errors_in_one_line() -> Iterator[None]:
    """For the time before the first update. fairseq asserts and raises bare exceptions, where a flag is at fault."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except Exception as error:
        raiser = Path(traceback.extract_tb(error.__traceback__)[-1].filename)
        if not {"fairseq", "omegaconf", "hydra"}.intersection(raiser.parts[-4:]):
            raise  # a fault in our code or the user's, where the traceback helps
        raise UserError(f"fairseq can't start ({first_line(error)[:300]}); check the flags and the data") from error


def check_flags(cfg: Any, gpus_are_elsewhere: bool = False) -> None:
    """What needs neither the data nor the model."""
    if not (cfg.dataset.max_tokens or cfg.dataset.batch_size):
        raise UserError("training needs a batch size; add --max-tokens or --batch-size")
    if not cfg.optimizer:
        raise UserError("training needs an optimizer; add one, such as --optimizer adam")
    if cfg.optimizer._name == "muon":
        check_whole_matrices(cfg)
    if not cfg.task.data:
        raise UserError("training needs a corpus; give the folder that `alibi-lm prepare` wrote")
    flags = {name: value for section in _SECTIONS.split() for name, value in settings(cfg, section).items()}
    enforce(RANGES, {name: flag(name) for name, value in flags.items() if value is not None}, Namespace(**flags))
    valid_lengths(cfg)
    _check_processes(cfg, gpus_are_elsewhere)
    if cfg.common.tensorboard_logdir:
        if not (find_spec("tensorboard") or find_spec("tensorboardX")):
            raise UserError("--tensorboard-logdir would write nothing; run: pip install tensorboard")
        check_writable(Path(cfg.common.tensorboard_logdir, "events"), "--tensorboard-logdir")


def _check_processes(cfg: Any, gpus_are_elsewhere: bool) -> None:
    """What fairseq would find only once its processes have started."""
    common, distributed = cfg.common, cfg.distributed_training
    if not (common.cpu or common.tpu):
        check_gpus("--cpu")
    has_gpus = not common.cpu and (torch.cuda.is_available() or gpus_are_elsewhere)
    alone = int(os.environ.get("WORLD_SIZE", distributed.distributed_world_size)) == 1
    zero = distributed.zero_sharding != "none"
    if distributed.ddp_backend == "fully_sharded":
        if not has_gpus:
            raise UserError("--ddp-backend fully_sharded needs GPUs; on CPUs use legacy_ddp with --zero-sharding os")
        if alone:
            raise UserError("--ddp-backend fully_sharded needs several processes; with one, remove it")
        if common.bf16 or zero:
            raise UserError("fully_sharded can't go with --bf16 or ZeRO; use --fp16 and --zero-sharding none")
    if zero and not find_spec("fairscale"):
        raise UserError("--zero-sharding needs fairscale; run: pip install fairscale")
    if zero and alone:
        raise UserError("--zero-sharding needs several processes; with one, remove it")
    if zero and has_gpus and common.fp16 and not (common.fp16_no_flatten_grads or common.memory_efficient_fp16):
        raise UserError("--zero-sharding can't shard fp16's flattened gradients; add --fp16-no-flatten-grads")


def check_trainer(trainer: Any, lengths: list[int]) -> None:
    _check_criterion(trainer.get_model(), trainer.get_criterion(), trainer.task.computing(trainer.get_criterion()))
    try_optimizer_and_schedule(trainer.cfg, trainer.device)
    if not trainer.cfg.dataset.disable_validation:
        _check_metric(trainer, lengths)
        for split in trainer.cfg.dataset.valid_subset.split(","):
            trainer.get_valid_iterator(split)


def _check_criterion(model: Any, typed: Any, criterion: Any) -> None:
    decoder = getattr(model, "decoder", None)
    adaptive = getattr(decoder, "adaptive_softmax", None) is not None
    is_ours = isinstance(decoder, Transformer)
    if type(criterion).__name__ == "FusedCrossEntropy" and not is_ours:
        raise UserError("fused_cross_entropy needs an --arch transformer_lm_alibi*; use cross_entropy here")
    if adaptive and type(criterion) is CrossEntropyCriterion:
        remedy = "fused_cross_entropy" if is_ours else "adaptive_loss"
        raise UserError(f"cross_entropy can't train this model's adaptive softmax; use --criterion {remedy}")
    if adaptive and not is_ours and isinstance(criterion, LabelSmoothedCrossEntropyCriterion):
        raise UserError("label smoothing can't train fairseq's own adaptive softmax; use --criterion adaptive_loss")
    if isinstance(criterion, AdaptiveLoss) and getattr(decoder, "pointer", None) is not None:
        raise UserError("adaptive_loss would bypass --pointer; use --criterion fused_cross_entropy")
    if isinstance(typed, AdaptiveLoss) and not adaptive:
        raise UserError("--criterion adaptive_loss needs --adaptive-softmax-cutoff; add that, or use cross_entropy")


def _check_metric(trainer: Any, lengths: list[int]) -> None:
    """The names come from the criterion itself, given a made-up batch. Another package's may need more."""
    criterion, metric = trainer.get_criterion(), trainer.cfg.checkpoint.best_checkpoint_metric
    if not type(criterion).__module__.startswith(("fairseq.", "alibi_plugin.")):
        return
    log = {"loss": 1, "nll_loss": 1, "ntokens": 2, "nsentences": 1, "sample_size": 1 if criterion.sentence_avg else 2}
    log |= {"total": 1, "n_correct": 1} if getattr(criterion, "report_accuracy", False) else {}
    with metrics.aggregate(new_root=True) as logged:
        trainer.task.reduce_metrics([log], criterion)
    names = [*(name for name in logged if name not in ("wps", "wpb", "bsz")), *(f"loss_{each}" for each in lengths)]
    if metric not in names:
        length = re.fullmatch(r"loss_(\d+)", metric)
        remedy = f"add {length[1]} to --valid-lengths" if length else f"choose from {', '.join(names)}"
        raise UserError(f"--best-checkpoint-metric {metric} is not logged by validation; {remedy}")


def upstream_model_notice(cfg: Any) -> str | None:
    """The ALiBi authors' fork turns these very architectures into ALiBi, so its commands run here and train another."""
    model = settings(cfg, "model")
    if not (instead := our_architecture_for(model.get("_name", ""))):
        return None
    positions = upstream_position(model).replace("none", "no")
    return (
        f"THIS IS NOT ALiBi: --arch {model['_name']} is fairseq's own model, with {positions} positions. "
        f"For ALiBi, as that name gives in the authors' fork, use --arch {instead}"
    )
