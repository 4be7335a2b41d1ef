"""A training run, from the one wrapper of fairseq's `call_main` to the last save."""

import logging
import math
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from fairseq import checkpoint_utils, tasks, utils
from fairseq.data import iterators
from fairseq.distributed import utils as distributed_utils
from fairseq.logging import progress_bar

from alibi_plugin.compat.distributed import processes_on_cpus
from alibi_plugin.compat.parsing import TASK
from alibi_plugin.compat.patching import Function, Overlay, patch, replaced
from alibi_plugin.errors import UserError
from alibi_plugin.files import check_writable
from alibi_plugin.training import checks, stopping
from alibi_plugin.training.epochs import Batches
from alibi_plugin.training.metrics import ProgressLine, shows_line, without_log
from alibi_plugin.training.same_run import listed
from alibi_plugin.training.saving import save_whole
from alibi_plugin.training.sizes import check_disk, check_memory
from alibi_plugin.training.start import Kind, Start, agreed_start, why_finished
from alibi_plugin.training.task import is_training_loop
from alibi_plugin.training.trainer import RunTrainer
from alibi_plugin.training.validation import LongValidation

logger = logging.getLogger(__name__)

_TEXT_CHANGED = 1000  # among the reasons to stop, of which the others are signals' numbers


@patch(distributed_utils, "call_main", expects="torch.multiprocessing.spawn(")
def _launch(original: Function, cfg: Any, main: Function, **kwargs: Any) -> Any:
    """In the process that the user started. Only the training of a language model gets our steps."""
    if getattr(cfg.task, "_name", None) != TASK or not is_training_loop(getattr(main, "__globals__", {})):
        with processes_on_cpus(cfg):
            return original(cfg, main, **kwargs)
    try:
        checks.check_flags(cfg)
        with stopping.signals_passed_to_ranks(), without_log(cfg), processes_on_cpus(cfg):
            return original(cfg, partial(_train, main), **kwargs)
    except UserError as error:
        if "job_logging_cfg" in cfg:  # hydra would print the traceback by itself
            raise SystemExit(f"error: {error}") from None
        raise


def _train(main: Function, cfg: Any) -> None:
    """In each rank. Until there is something to save, a signal ends it at once."""
    with stopping.ending_every_rank(), stopping.handling_signals(stopping.end), without_log(cfg):
        utils.import_user_module(cfg.common)
        start = agreed_start(cfg)
        if not start.finished:
            Run(cfg, start).carry_out(main)
            return
        if distributed_utils.is_master(cfg.distributed_training) and not cfg.checkpoint.no_save:
            start.folder.complete_last_save()
        logger.info("already trained for %d updates; raise %s to go on", start.updates, start.finished)


class Run:
    """One process's part. fairseq's loop does the training, and calls these methods at a few points."""

    trainer: RunTrainer
    validation: LongValidation
    gpus_are_elsewhere = False

    def __init__(self, cfg: Any, start: Start) -> None:
        self.cfg = cfg
        self.start = start
        self.line = ProgressLine()
        self.saved_updates = start.updates
        self.signals: list[int] = []
        self.held = ExitStack()  # to the end of the run
        self.before_first_update = ExitStack()
        self.patience: dict[str, Any] = {}  # fairseq's own state of it

    def carry_out(self, main: Function) -> None:
        check_memory(self.cfg, self.start.network, self.gpus_are_elsewhere)
        if not self.cfg.checkpoint.no_save:
            check_writable(self.start.folder.last, "--save-dir")
        if self.cfg.common.fp16 or self.cfg.common.bf16:
            self.cfg.ema.ema_fp32 = True  # in half precision, a slow average would never move
        with self.held:
            self.held.callback(self.line.close)
            self.held.enter_context(self._called_by(main.__globals__))
            with self.before_first_update:
                self.before_first_update.enter_context(checks.fairseqs_errors_in_one_line())
                main(self.cfg)
            self.finish()
        if self.cfg.checkpoint.no_save or not distributed_utils.is_master(self.cfg.distributed_training):
            return
        if updates := self.start.folder.updates_of_best():
            logger.info("%s is from update %d", self.start.folder.best.name, updates)
        if self.line.bar is not None:
            print(f"The checkpoints are in {self.cfg.checkpoint.save_dir}.")

    @contextmanager
    def _called_by(self, loop: dict[str, Any]) -> Iterator[None]:
        """`loop` is the globals of `fairseq-train`. Nothing outside of this run sees these replacements."""
        self.patience = vars(loop["should_stop_early"])
        save = partial(self.save)
        save.__dict__ = vars(checkpoint_utils.save_checkpoint)  # where the loop looks for the best loss
        checkpoints = {"verify_checkpoint_directory": lambda _: None, "load_checkpoint": self.load}
        bars = {"progress_bar": _no_bar} if shows_line(self.cfg) else {}
        loaders = Overlay(torch.utils, data=Overlay(torch.utils.data, DataLoader=stopping.DataLoader))
        with (
            replaced(vars(iterators), torch=Overlay(torch, utils=loaders), EpochBatchIterator=Batches),
            replaced(
                loop,
                tasks=Overlay(tasks, setup_task=self.setup_task),
                Trainer=partial(RunTrainer, self.start, self.line),
                checkpoint_utils=Overlay(checkpoint_utils, **checkpoints, save_checkpoint=save),
                iterators=Overlay(iterators, GroupedIterator=partial(_Updates, self)),
                progress_bar=Overlay(progress_bar, **bars),
                get_valid_stats=partial(self.complete_validation, loop["get_valid_stats"]),
            ),
        ):
            yield

    def setup_task(self, cfg: Any) -> Any:
        task = tasks.setup_task(cfg)
        task.text = self.start.text
        task.batching = self.cfg.dataset
        return task

    def load(self, _: Any, trainer: RunTrainer, **__: Any) -> tuple[None, Batches]:
        """All that can fail is tried here, before the first update and before anything is written."""
        start = self.start
        self.trainer = trainer
        self.validation = LongValidation(trainer, start.text, start.network)
        checks.check_trainer(trainer, self.validation.lengths)
        if trainer.is_data_parallel_master:
            check_disk(self.cfg, trainer.get_model())
        batches = trainer.load_start()
        if trainer.is_data_parallel_master:
            self._announce()
        self.begin()
        vars(checkpoint_utils.save_checkpoint).pop("best", None)  # fairseq keeps both on its functions
        if start.best is not None:
            checkpoint_utils.save_checkpoint.best = start.best
        self.patience.clear()
        self.patience.update(start.record.patience)
        self.before_first_update.close()
        return None, batches

    def _announce(self) -> None:
        start = self.start
        if changes := listed(start.changes):
            verb = "resuming" if start.kind == Kind.RESUME else "starting from"
            logger.warning("%s %s with other settings: %s", verb, start.path, changes)
        if start.has_average and not self.cfg.ema.store_ema:
            logger.warning("%s has EMA weights, which new checkpoints will lack without --store-ema", start.path)
        if self.cfg.common.fp16 and not self.trainer.cuda:
            logger.warning("this run is on a CPU, where --fp16 is usually many times slower; remove that flag")
        if notice := checks.upstream_model_notice(self.cfg):
            logger.warning("\n%s\n%s\n%s", "!" * 80, notice, "!" * 80)

    def begin(self) -> None:
        """Tries validation on a little text, and takes the save folder."""
        self.try_validation()
        folder, trainer = self.start.folder, self.trainer
        if not self.cfg.checkpoint.no_save and trainer.is_data_parallel_master:
            self.held.enter_context(folder.claimed())
            trainer.metrics.open(folder.metrics)
        if not self.cfg.checkpoint.no_save and trainer.should_save_checkpoint_on_current_rank:
            folder.clear_leftovers()
        self.held.enter_context(stopping.signals_noted_in(self.signals))
        if self.start.kind != Kind.FRESH:
            logger.info("the run %s", self.start)

    def try_validation(self) -> None:
        """On one batch and one window, which need as much memory as the whole split."""
        for split in () if self.cfg.dataset.disable_validation else self.start.text.valid:
            self.score(split, self.trainer.get_valid_iterator(split).frozen_batches[:1])
            self.validation.nll(split, first_tokens=max(self.validation.lengths, default=0))

    @torch.no_grad()
    def score(self, split: str, batches: Any) -> None:
        trainer, samples = self.trainer, self.trainer.task.dataset(split)
        for batch in batches:
            sample, _ = trainer._prepare_sample(samples.collater([samples[index] for index in batch]))
            trainer.task.valid_step(sample, trainer.model, trainer.criterion)

    def between_updates(self) -> None:
        """Here the last update's validation and saving are over, and none of the next one's batches is drawn."""
        trainer = self.trainer
        has_changed = trainer.is_data_parallel_master and self.start.text.has_changed(trainer.batches.epoch)
        reason = self._highest(_TEXT_CHANGED if has_changed else next(iter(self.signals), 0))
        if not reason:
            return
        self.save_last()
        self._highest(0)  # a launcher kills all ranks once one ends, so they wait for the one that writes
        flags, updates = self.cfg.checkpoint, trainer.get_num_updates()
        saved = updates and not (flags.no_save or flags.no_last_checkpoints)
        if reason == _TEXT_CHANGED:
            remedy = "restore it and run the same command again" if saved else "run again once it is complete"
            corpus = self.cfg.task.data[:200]
            raise UserError(f"the corpus {corpus} changed during the run, at update {updates}; {remedy}")
        if trainer.is_data_parallel_master:
            outcome = "saved; the same command resumes" if saved else "nothing was saved"
            logger.warning("stopped by %s after %d updates, and %s", signal.Signals(reason).name, updates, outcome)
        stopping.end(reason)

    def _highest(self, number: int) -> int:
        """Among all ranks. This is the one time in an update that our code makes the host wait for the device."""
        if not dist.is_initialized():
            return number
        agreed = torch.full((), number, device=self.trainer.device)
        dist.all_reduce(agreed, dist.ReduceOp.MAX)
        return int(agreed)

    def complete_validation(
        self, upstream_stats: Function, cfg: Any, trainer: RunTrainer, stats: Any, *more: Any
    ) -> Any:
        """fairseq has gone through one split, and is about to log it."""
        split = trainer.valid_split
        updates = trainer.get_num_updates()
        nats, tokens = trainer.valid_totals.read()
        by_length = self.validation.nll(split)
        self.line.show(updates, split, float(stats["loss"]))
        for length, nll in by_length.items():
            stats[f"loss_{length}"] = nll / math.log(2)
            self.line.show(updates, f"at {length}", nll / math.log(2))
        trainer.metrics.add_training_row()
        in_samples = {cfg.task.tokens_per_sample: nats / tokens} if tokens else {}
        for length, nll in (in_samples | by_length).items():
            trainer.metrics.add(split, length, nll)
        return upstream_stats(cfg, trainer, stats, *more)

    def save(self, flags: Any, trainer: RunTrainer, batches: Batches, loss: float | None) -> None:
        start = self.start
        updates = trainer.get_num_updates()
        next_epoch = batches.state_dict()["epoch"]
        seconds = trainer.cumulative_training_time()
        start.record.patience = dict(self.patience)
        start.record.finished = why_finished(self.cfg, updates, next_epoch, seconds, self.patience)
        if start.record.finished:
            trainer.metrics.add_training_row()
        if trainer.should_save_checkpoint_on_current_rank and not flags.no_save:
            if loss is not None:
                start.later_work += start.other_best
                start.other_best = []
            start.folder.keep_apart(start.later_work)
            start.later_work = []
            if trainer.is_data_parallel_master:
                trainer.task.alibi_vocabulary.save(start.folder.path)
        save_whole(flags, trainer, batches, loss, start.folder.last)
        self.saved_updates = updates

    def save_last(self) -> None:
        if self.trainer.get_num_updates() != self.saved_updates:
            only_last = Overlay(self.cfg.checkpoint, save_interval_updates=0, no_epoch_checkpoints=True)
            self.save(only_last, self.trainer, self.trainer.batches, None)

    def finish(self) -> None:
        """fairseq does not save a run that ends between two of its --save-interval epochs."""
        self.trainer.metrics.add_training_row()
        self.save_last()


class _Updates(iterators.GroupedIterator):
    """An epoch's batches, grouped by update."""

    def __init__(self, run: Run, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.run = run
        if shows_line(run.cfg):
            run.line.begin_epoch(run.trainer, run.trainer.batches.epoch, self.n, len(self))

    def __next__(self) -> Any:
        if self.has_next():
            self.run.between_updates()
        return super().__next__()


def _no_bar(*args: Any, **options: Any) -> Any:
    return progress_bar.progress_bar(*args, **options | {"log_format": "simple"})
