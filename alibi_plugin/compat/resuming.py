"""Resuming continues the same run exactly, or says why it can't."""

import logging
from contextlib import AbstractContextManager, ExitStack, nullcontext
from pathlib import Path
from typing import Any

from fairseq import checkpoint_utils
from fairseq.distributed import utils as distributed_utils
from fairseq.trainer import Trainer

from alibi_plugin.checkpoints.reading import read_checkpoint, tokens_a_step
from alibi_plugin.compat.patching import Function, mend
from alibi_plugin.compat.same_run import check_same_run
from alibi_plugin.errors import UserError
from alibi_plugin.output.files import only_writer

logger = logging.getLogger(__name__)

_SECONDS_FOR_LAST_RUN_TO_END = 4  # a killed run's data loaders hold its lock until they notice
_locks = ExitStack()


@mend(distributed_utils, "call_main", expects="main(cfg, **kwargs)")
def _unlock_at_the_end(original: Function, *args: Any, **kwargs: Any) -> Any:
    with _locks:
        return original(*args, **kwargs)


@mend(checkpoint_utils, "load_checkpoint", expects="checkpoint_path = cfg.restore_file")
def _claim_folder_and_check_paths(original: Function, cfg: Any, trainer: Any, **kwargs: Any) -> Any:
    check_starting_points(cfg, trainer)
    if trainer.is_data_parallel_master and not cfg.no_save and "://" not in cfg.save_dir:
        _locks.close()
        refusal = f"another run is saving into {Path(cfg.save_dir)}; wait for it, or choose another --save-dir"
        _locks.enter_context(only_writer(Path(cfg.save_dir), refusal, _SECONDS_FOR_LAST_RUN_TO_END))
    loaded = original(cfg, trainer, **kwargs)
    limits = trainer.cfg.optimization
    if 0 < limits.max_update <= trainer.get_num_updates():
        logger.info("already trained for %d updates; raise --max-update to go on", trainer.get_num_updates())
        limits.max_epoch = -1  # fairseq tests --max-update only after a step, but this before the first
    return loaded


def resumes_itself(cfg: Any) -> bool:
    """Whether the same command would go on from what this run saves."""
    own = Path(cfg.restore_file).resolve() == Path(cfg.save_dir, "checkpoint_last.pt").resolve()
    resets = cfg.reset_optimizer or cfg.reset_dataloader or cfg.reset_lr_scheduler
    return (own or cfg.restore_file == "checkpoint_last.pt") and not resets


def check_starting_points(cfg: Any, trainer: Any) -> None:
    folder, ending = Path(cfg.save_dir), f"{trainer.checkpoint_suffix or ''}.pt"
    resumes = (folder / f"checkpoint_last{ending}").exists()
    starts = {"--continue-once": cfg.continue_once, "--finetune-from-model": cfg.finetune_from_model}
    for option, name in ({"--restore-file": cfg.restore_file} | ({} if resumes else starts)).items():
        path = (name or "").replace(".pt", ending)
        if name not in (None, "checkpoint_last.pt") and "://" not in path and not Path(path).is_file():
            raise UserError(f"{option} {path} does not exist; correct it, or drop it to train from scratch")
    if resumes and not cfg.no_save and not resumes_itself(cfg):
        logger.warning(
            "this run does not continue checkpoint_last.pt in %s, and will replace it; see --continue-once", folder
        )
    start = Path(cfg.finetune_from_model or "")
    if not cfg.no_save and start.name.startswith("checkpoint") and start.resolve().parent == folder.resolve():
        raise UserError(f"this run would replace {start}, which it starts from; choose a new --save-dir")


@mend(Trainer, "load_checkpoint", expects="self.model.load_state_dict(")
def _check_it_is_the_same_run(
    original: Function, self: Any, filename: str, reset_optimizer: bool = False, *args: Any, **kwargs: Any
) -> Any:
    path, decoder = Path(filename), getattr(self.get_model(), "decoder", self)
    if not path.is_file():
        return original(self, filename, reset_optimizer, *args, **kwargs)
    state = read_checkpoint(path, verify=False)
    changed, saved_step = check_same_run(state, path, self, reset_optimizer), tokens_a_step(state)
    del state  # it may not be mapped, and fairseq reads its own
    loading: AbstractContextManager[None] = nullcontext()
    if changed is not None and hasattr(decoder, "keeping_own_weights"):
        loading = decoder.keeping_own_weights(changed)
    try:
        with loading:
            extra_state = original(self, filename, reset_optimizer, *args, **kwargs)
    except Exception as error:  # fairseq raises no narrower type
        if not (isinstance(cause := error.__context__, RuntimeError) and "state_dict" in str(cause)):
            raise
        misfit = str(cause).splitlines()[1].strip()[:200]
        raise UserError(f"the weights in {path} don't fit this model ({misfit}); use its sizes and parts") from None
    if extra_state and not (reset_optimizer or self.cfg.checkpoint.reset_dataloader):
        _keep_the_place_in_the_epoch(extra_state["train_iterator"], saved_step, tokens_a_step({"cfg": self.cfg}))
    return extra_state


def _keep_the_place_in_the_epoch(place: dict[str, Any], before: int, now: int) -> None:
    """fairseq counts each rank's batches, which means another place once the tokens of a step change."""
    if before != now and place.get("iterations_in_epoch"):
        place["iterations_in_epoch"] = place["iterations_in_epoch"] * before // now
        logger.warning(
            "all ranks' batches now have %d tokens, not %d, so this epoch may repeat some text and skip other",
            now,
            before,
        )
