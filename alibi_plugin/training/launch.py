"""The one wrapper of fairseq's `call_main`, and the steps of a training run in their order."""

import logging
from contextlib import ExitStack
from functools import partial
from typing import Any

from fairseq import utils
from fairseq.distributed import utils as distributed_utils

from alibi_plugin.compat.distributed import processes_on_cpus
from alibi_plugin.compat.patching import Function, patch
from alibi_plugin.training import checks, failures, signals, terminal
from alibi_plugin.training.run import Run
from alibi_plugin.training.saving import complete_last_save
from alibi_plugin.training.start import agreed_start
from alibi_plugin.training.task import TASK, is_training_loop

logger = logging.getLogger(__name__)


@patch(distributed_utils, "call_main", expects="torch.multiprocessing.spawn(")
def _launch(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    """In the process that the user started. Any other job than training a language model gets only the last step."""
    with ExitStack() as steps:
        if getattr(cfg.task, "_name", None) == TASK and is_training_loop(getattr(main, "__globals__", {})):
            steps.enter_context(failures.one_line_under_hydra(cfg))
            checks.check_flags(cfg)
            steps.enter_context(signals.passed_to_ranks())
            steps.enter_context(terminal.without_log(cfg))
            main = partial(_train, main)
        steps.enter_context(processes_on_cpus(cfg))
        return original(cfg, main, **kwargs)


def _train(main: Function, cfg: Any) -> None:
    """In each rank."""
    with failures.ending_every_rank(), signals.ending_at_once(), terminal.without_log(cfg):
        utils.import_user_module(cfg.common)
        start = agreed_start(cfg)
        if start.finished:
            if distributed_utils.is_master(cfg.distributed_training):
                complete_last_save(cfg.checkpoint, start.folder)
            logger.info("already trained for %d updates; raise %s to go on", start.updates, start.finished)
            return
        Run(cfg, start).carry_out(main)
