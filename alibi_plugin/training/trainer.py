"""fairseq's trainer, with the few methods that a run needs otherwise."""

import ast
import math
from contextlib import nullcontext
from functools import partial
from typing import Any

from fairseq import checkpoint_utils
from fairseq.logging import metrics
from fairseq.trainer import Trainer

from alibi_plugin.checkpoints.record import make_record
from alibi_plugin.compat.patching import expect
from alibi_plugin.errors import UserError, first_line, out_of_memory_advice
from alibi_plugin.names import without_local_paths
from alibi_plugin.training import epochs, muon, optimizer
from alibi_plugin.training.metrics import Metrics, ProgressLine, Totals
from alibi_plugin.training.start import Start

_BATCH_SETTINGS = "--max-tokens (and raise --update-freq to match), or add --checkpoint-activations"
_SMOOTHING = 0.1  # the newest update's share in the loss on the progress line

expect(Trainer, "train_step", "attempting to recover from OOM")
expect(Trainer, "train_step", "ignore_grad=is_dummy_batch")
expect(Trainer, "load_checkpoint", "self.optimizer.load_state_dict(last_optim_state, optimizer_overrides)")
expect(Trainer, "_reduce_and_log_stats", "self.task.reduce_metrics(logging_outputs")
expect(checkpoint_utils, "save_checkpoint", "save_checkpoint.best")


class RunTrainer(Trainer):
    def __init__(self, start: Start, line: ProgressLine, *args: Any) -> None:
        super().__init__(*args)
        self.start = start
        self.line = line
        self.metrics = Metrics(start.record, self)
        self.batches: Any = None  # the epoch's
        self.valid_split = ""  # of the validation in progress
        self.valid_totals = Totals(self.device)
        self._is_in_step = False

    def load_start(self) -> epochs.Batches:
        """In place of fairseq's `load_checkpoint`, which would make the choices again."""
        start = self.start
        extra = self._load_file() if start.path else {}
        place = {} if "reset_dataloader" in start.resets else extra.get("train_iterator", {})
        self.get_train_iterator(place.get("epoch", 1))
        if place and start.layout:
            self.batches = epochs.go_on(self.batches, place, start.layout, epochs.Layout.of(self.cfg))
        if "reset_optimizer" in start.resets:
            self._previous_training_time = 0.0
        elif extra:
            self._previous_training_time = float(self._previous_training_time)
            epoch_ended = not (place.get("iterations_in_epoch", 1) or place.get("earlier"))
            self._continue_schedule(extra, epoch_ended)
        self.lr_step(self.batches.epoch)
        wall = metrics.get_meter("default", "wall")  # a loaded one is stopped
        wall.start()
        wall.start_time -= self._previous_training_time
        return self.batches

    def _load_file(self) -> dict[str, Any]:
        start, ema = self.start, self.cfg.ema
        keeping_own_weights = getattr(self.get_model().decoder, "keeping_own_weights", nullcontext)
        stores_average = ema.store_ema
        ema.store_ema = stores_average and start.has_average  # or else the average begins afresh
        try:
            with keeping_own_weights(start.changes):
                return self.load_checkpoint(
                    str(start.path),
                    reset_optimizer="reset_optimizer" in start.resets,
                    reset_lr_scheduler=not start.keeps_schedule,
                    optimizer_overrides=ast.literal_eval(self.cfg.checkpoint.optimizer_overrides),
                    reset_meters="reset_meters" in start.resets,
                )
        except Exception as error:  # fairseq hides any failure to load the weights behind a bare Exception
            cause = error.__context__ if type(error) is Exception else None
            if isinstance(cause, UserError):
                raise cause from None
            if not isinstance(cause, RuntimeError):
                raise
            misfit = str(cause).strip().splitlines()[-1].strip()[:200]
            raise UserError(f"the weights in {start.path} don't fit this model ({misfit}); use its sizes") from None
        finally:
            ema.store_ema = stores_average

    def _build_optimizer(self) -> None:
        if self.cfg.optimizer._name == "muon":
            muon.mark_groups(self.get_model())
            self.cfg.common.fp16_no_flatten_grads = True  # which would hide the matrices
        super()._build_optimizer()
        built = self._optimizer
        new_rate = bool({"lr", "lr_scheduler"} & self.start.changes.keys() or "reset_lr_scheduler" in self.start.resets)
        built.load_state_dict = partial(optimizer.load_state, built, built.load_state_dict, new_rate)

    def _continue_schedule(self, extra: dict[str, Any], epoch_ended: bool) -> None:
        self.set_num_updates(self.start.updates)  # which fairseq does only with an optimizer state
        if self.cfg.ema.store_ema and self.start.has_average:
            self.ema.update_freq_counter = extra.get("ema_counter", self.start.updates % self.cfg.ema.ema_update_freq)
        if not self.start.keeps_schedule:
            return
        if plateau := self._plateau():
            plateau.num_bad_epochs = extra.get("epochs_on_plateau", 0)
        if epoch_ended:  # fairseq saves before it tells the schedule the epoch's loss
            self.lr_step(self.batches.epoch - 1, extra.get("val_loss"))

    def _plateau(self) -> Any:
        inner = getattr(self.lr_scheduler, "lr_scheduler", None)
        return inner if hasattr(inner, "num_bad_epochs") else None

    def state_dict(self) -> dict[str, Any]:
        state = super().state_dict()
        state["cfg"] = without_local_paths(state["cfg"])
        state["cfg"]["task"].pop("valid_lengths", None)  # fairseq without the plugin refuses a key that it lacks
        state["task_state"] |= make_record(self.task.alibi_vocabulary, self.metrics.current_record())
        if state.get("last_optimizer_state"):
            state["last_optimizer_state"] = state["last_optimizer_state"] | optimizer.exact_state(self.optimizer)
        if self.cfg.ema.store_ema:
            state["extra_state"]["ema_counter"] = self.ema.update_freq_counter
        if plateau := self._plateau():
            state["extra_state"]["epochs_on_plateau"] = plateau.num_bad_epochs
        return state

    def cumulative_training_time(self) -> float:
        return float(super().cumulative_training_time())  # a tensor, among several ranks

    def get_lr(self) -> float:
        """For --stop-min-lr, which an unbroken run would not look at in the middle of an epoch."""
        return math.inf if self.batches.iterations_in_epoch or self.batches.earlier else super().get_lr()

    def get_train_iterator(self, epoch: int, **options: Any) -> epochs.Batches:
        """A kept iterator would go on with the order of the epoch in which this process made it."""
        flags, before = self.cfg.dataset, self.batches
        varies = flags.curriculum or flags.update_ordered_indices_seed or str(self.cfg.task.shorten_method) != "none"
        is_new = varies or (before is not None and before.earlier) or len(self.start.text.shards) > 1
        if is_new:
            self.task.dataset_to_epoch_iter.pop(self.task.datasets.get(flags.train_subset), None)
        self.batches = super().get_train_iterator(epoch, **options | {"disable_iterator_cache": bool(is_new)})
        if before is not None and before is not self.batches:
            before.release()
        return self.batches

    def get_valid_iterator(self, subset: str, **options: Any) -> Any:
        self.valid_split = subset
        self.valid_totals = Totals(self.device)
        return super().get_valid_iterator(subset, **options)

    def train_step(self, samples: list[Any], raise_oom: bool = True) -> Any:
        """fairseq would drop a batch that runs out of memory, and a rank's count of tokens if its last is a filler."""
        self._is_in_step = True
        try:
            with out_of_memory_advice(_BATCH_SETTINGS):
                return super().train_step(sorted(samples, key=bool), raise_oom=True)
        except FloatingPointError as error:
            raise UserError(
                f"training diverged at update {self.get_num_updates() + 1} ({first_line(error).rstrip('.')}); "
                "lower --lr, or set --clip-norm, and resume from the last checkpoint"
            ) from error
        finally:
            self._is_in_step = False

    def _reduce_and_log_stats(self, logging_outputs: Any, sample_size: Any, grad_norm: Any = None) -> Any:
        """The logs are those of all ranks."""
        totals = self.metrics.unlogged if self._is_in_step else self.valid_totals
        totals.add(logging_outputs)
        logged = super()._reduce_and_log_stats(logging_outputs, sample_size, grad_norm)
        if not self._is_in_step:
            return logged
        if self.get_num_updates() % self.cfg.common.log_interval == 0:
            self.metrics.add_training_row()
        self.line.show(self.get_num_updates(), "loss", float(logged["loss"]), _SMOOTHING)
        return logged

    # After a failure in a step, fairseq calls these two to save crash.pt. The other ranks would never join in.

    def consolidate_optimizer(self) -> None:
        if not self._skips_crash_file():
            super().consolidate_optimizer()

    def save_checkpoint(self, filename: str, extra_state: Any) -> None:
        if not self._skips_crash_file():
            super().save_checkpoint(filename, extra_state)

    def _skips_crash_file(self) -> bool:
        return self._is_in_step and (self.data_parallel_world_size > 1 or self.cfg.checkpoint.no_save)
