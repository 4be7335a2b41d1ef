"""What would fail at a later update, a validation or a save is refused before the first update."""

import ast
import logging
import math
import os
import re
from argparse import Namespace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.criterions.label_smoothed_cross_entropy import LabelSmoothedCrossEntropyCriterion
from fairseq.logging import metrics

from alibi_plugin.checkpoints.reading import read_checkpoint, settings, stock_position
from alibi_plugin.compat.flags import Rule, at_least
from alibi_plugin.compat.parsing import our_architecture_for
from alibi_plugin.devices import check_gpus
from alibi_plugin.errors import UserError
from alibi_plugin.files import check_writable
from alibi_plugin.network import Transformer
from alibi_plugin.options import flag
from alibi_plugin.training.optimizer import try_optimizer_and_schedule
from alibi_plugin.training.validation import valid_lengths

logger = logging.getLogger(__name__)

_SECTIONS = (
    "common",
    "dataset",
    "optimization",
    "checkpoint",
    "ema",
    "distributed_training",
    "optimizer",
    "lr_scheduler",
)
_MOST = 2**31 - 1


def _is_pair_of_decays(text: Any, _: Namespace) -> bool:
    """fairseq would run the text as Python."""
    numbers = re.fullmatch(r"[\[(]?\s*([\d.e-]+)\s*,\s*([\d.e-]+)\s*[\])]?", str(text).strip())
    return numbers is not None and all(0 <= float(each) < 1 for each in numbers.groups())


def _is_dictionary(text: str, _: Namespace) -> bool:
    try:
        return isinstance(ast.literal_eval(text), dict)
    except SyntaxError:
        return False


# Unlike those of compat/flags.py, these hold for any value, typed or not, and so for `fairseq-hydra-train` too.
RANGES = [
    at_least(0, "lr weight_decay clip_norm max_update max_epoch stop_time_hours warmup_updates min_lr lr_shrink"),
    at_least(0, "end_learning_rate save_interval_updates ema_start_update num_workers"),
    at_least(1, "update_freq save_interval log_interval validate_interval ema_update_freq distributed_world_size"),
    at_least(1, "fp16_init_scale fp16_scale_window required_batch_size_multiple"),
    Rule("adam_eps adamax_eps t_mult", "must be above 0; raise it", lambda v, _: 0 < v < math.inf),
    Rule("momentum ema_decay", "must be at least 0 and below 1; change it", lambda v, _: 0 <= v < 1),
    Rule("stop_min_lr warmup_init_lr", "must be a number; change it", lambda v, _: math.isfinite(v)),
    Rule("adam_betas adamax_betas", "must be two numbers from 0 to below 1, as in '(0.9, 0.98)'", _is_pair_of_decays),
    Rule(
        "max_tokens max_tokens_valid batch_size batch_size_valid", f"must be at most {_MOST:,}", lambda v, _: v <= _MOST
    ),
    Rule(
        "seed",
        "plus the updates must stay below 2^32; lower it",
        lambda v, s: 0 <= v < 2**32 - (s.max_update or 2**30) - 1,
    ),
    Rule("keep_interval_updates_pattern", "must be −1 or at least 1; change it", lambda v, _: v == -1 or v > 0),
    Rule("optimizer_overrides", "is not a plain dictionary; write it as \"{'lr': 0.1}\"", _is_dictionary),
    Rule("write_checkpoints_asynchronously", "can leave half a checkpoint; remove it", lambda v, _: not v),
    Rule(
        "patience",
        "never ends a run with --disable-validation; remove one",
        lambda v, s: v <= 0 or not s.disable_validation,
    ),
    Rule(
        "ema_seed_model",
        "has no EMA weights; give a checkpoint of a run with --store-ema",
        lambda value, _: "ema" in read_checkpoint(Path(value), verify=False).get("extra_state", {}),
    ),
    Rule(
        "checkpoint_suffix",
        "would break the names of --keep-best-checkpoints; choose one without an underscore",
        lambda value, flags: "_" not in value or flags.keep_best_checkpoints <= 0,
    ),
    Rule(
        "save_dir restore_file finetune_from_model continue_once",
        "is not a local path; copy or mount it",
        lambda value, _: "://" not in value,
    ),
]


def check_flags(cfg: Any, gpus_are_elsewhere: bool = False) -> None:
    """What needs neither the data nor the model."""
    if not (cfg.dataset.max_tokens or cfg.dataset.batch_size):
        raise UserError("training needs a batch size; add --max-tokens or --batch-size")
    if not cfg.optimizer:
        raise UserError("training needs an optimizer; add one, such as --optimizer adam")
    if not cfg.task.data:
        raise UserError("training needs a corpus; give the folder that `alibi-lm prepare` wrote")
    _check_ranges(cfg)
    valid_lengths(cfg)
    _check_processes(cfg, gpus_are_elsewhere)
    if cfg.common.tensorboard_logdir:
        if not (find_spec("tensorboard") or find_spec("tensorboardX")):
            raise UserError("--tensorboard-logdir would write nothing; run: pip install tensorboard")
        check_writable(Path(cfg.common.tensorboard_logdir, "events"), "--tensorboard-logdir")


def _check_ranges(cfg: Any) -> None:
    flags = {name: value for section in _SECTIONS for name, value in settings({"cfg": cfg}, section).items()}
    for rule, name in ((each, name) for each in RANGES for name in each.names.split() if flags.get(name) is not None):
        is_list = name in ("lr", "update_freq") and not isinstance(flags[name], int | float)
        for value in flags[name] if is_list else [flags[name]]:
            if not rule.allows(value, Namespace(**flags)):
                raise UserError(f"{flag(name)}{'' if value is True else f' {value}'} {rule.reason}")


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
            raise UserError(
                "--ddp-backend fully_sharded can't go with --bf16 or ZeRO; use fp16 and --zero-sharding none"
            )
    if zero and not find_spec("fairscale"):
        raise UserError("--zero-sharding needs fairscale; run: pip install fairscale")
    if zero and alone:
        raise UserError("--zero-sharding needs several processes; with one, remove it")
    if zero and has_gpus and common.fp16 and not (common.fp16_no_flatten_grads or common.memory_efficient_fp16):
        raise UserError("--zero-sharding can't shard fp16's flattened gradients; add --fp16-no-flatten-grads")


def check_trainer(trainer: Any, lengths: list[int]) -> None:
    _check_criterion(trainer.get_model(), trainer.get_criterion())
    try_optimizer_and_schedule(trainer.cfg, trainer.device)
    if not trainer.cfg.dataset.disable_validation:
        _check_metric(trainer, lengths)
        for split in trainer.cfg.dataset.valid_subset.split(","):
            trainer.get_valid_iterator(split)


def _check_criterion(model: Any, criterion: Any) -> None:
    decoder = getattr(model, "decoder", None)
    adaptive, is_ours = getattr(decoder, "adaptive_softmax", None) is not None, isinstance(decoder, Transformer)
    if type(criterion).__name__ == "FusedCrossEntropy" and not is_ours:
        raise UserError("fused_cross_entropy needs an --arch transformer_lm_alibi*; use cross_entropy here")
    if adaptive and type(criterion) is CrossEntropyCriterion:
        raise UserError("cross_entropy can't train an adaptive softmax; use --criterion fused_cross_entropy")
    if adaptive and not is_ours and isinstance(criterion, LabelSmoothedCrossEntropyCriterion):
        raise UserError("label smoothing can't train fairseq's own adaptive softmax; use --criterion adaptive_loss")
    if isinstance(criterion, AdaptiveLoss) and getattr(decoder, "pointer", None) is not None:
        raise UserError(
            "adaptive_loss would bypass --pointer and leave it untrained; use --criterion fused_cross_entropy"
        )
    if isinstance(criterion, AdaptiveLoss) and not adaptive:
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


def stock_model_notice(cfg: Any) -> str | None:
    """The ALiBi authors' fork turns these very architectures into ALiBi, so its commands run here and train another."""
    model = settings({"cfg": cfg}, "model")
    if not (instead := our_architecture_for(model.get("_name", ""))):
        return None
    return (
        f"THIS IS NOT ALiBi: --arch {model['_name']} is fairseq's own model, with {stock_position(model)} positions. "
        f"For ALiBi, as that name gives in the authors' fork, use --arch {instead}"
    ).replace("none positions", "no positions")


def warn_of_stock_model(cfg: Any) -> None:
    if notice := stock_model_notice(cfg):
        logger.warning("\n%s\n%s\n%s", "!" * 80, notice, "!" * 80)
