"""`--task language_modeling`, as a subclass of fairseq's own under the same name."""

import traceback
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, Optional

import torch
from fairseq import tasks
from fairseq.criterions.adaptive_loss import AdaptiveLoss
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.data import ConcatDataset, MonolingualDataset, NestedDictionaryDataset
from fairseq.data.indexed_dataset import infer_dataset_impl
from fairseq.tasks.language_modeling import LanguageModelingConfig, LanguageModelingTask

from alibi_plugin.checkpoints.record import make_record
from alibi_plugin.compat.eval_lm import loader_of_every_token
from alibi_plugin.compat.flags import TRANSFORMERS
from alibi_plugin.compat.generating import continue_prompts
from alibi_plugin.compat.parsing import TASK
from alibi_plugin.compat.patching import expect
from alibi_plugin.errors import UserError, first_line, out_of_memory_advice
from alibi_plugin.models.model import AlibiLanguageModel, FusedCrossEntropy
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.options import PAD, check_length
from alibi_plugin.text.vocabulary import Vocabulary
from alibi_plugin.training.epochs import longest_sample, recut
from alibi_plugin.training.text import Text, missing_split, shard_folders, shared_vocabulary

expect(LanguageModelingTask, "load_dataset", "paths[(epoch - 1) % len(paths)]")
expect(LanguageModelingTask, "eval_lm_dataloader", "ignore_invalid_inputs=True")
expect(LanguageModelingTask, "inference_step", 'prefix_tokens = sample["net_input"]["src_tokens"]')


@dataclass
class TaskConfig(LanguageModelingConfig):
    valid_lengths: Optional[str] = field(  # noqa: UP045  # fairseq reads the type by its spelling
        default=None, metadata={"help": "also validate in windows of these lengths, as in 512,3072; logs loss_512…"}
    )


def is_training_loop(names: dict[str, Any]) -> bool:
    """Whether these are the globals of `fairseq-train`, which may run as `__main__`."""
    return Path(names.get("__file__") or "").parts[-2:] == ("fairseq_cli", "train.py")


class AlibiTask(LanguageModelingTask):
    alibi_vocabulary: Vocabulary | None = None
    fuses_loss = False  # the model is ours, and no user's subclass, which may compute something else
    # A training run sets these two.
    text: Text | None = None
    batching: Any = None  # fairseq's `dataset` settings

    @classmethod
    def setup_task(cls, args: Any, **kwargs: Any) -> "AlibiTask":
        """By now `fairseq-eval-lm` has subtracted the context window from the length."""
        if args.tokens_per_sample < 1:
            raise UserError("--tokens-per-sample must be at least 1, and above any --context-window")
        check_length(args.tokens_per_sample, "--tokens-per-sample")
        vocabulary = shared_vocabulary(args.data) if args.data else None
        _ = vocabulary and vocabulary.symbols  # refuses a faulty dictionary, on which fairseq would fail obscurely
        task = super().setup_task(args, **kwargs)
        task.alibi_vocabulary = vocabulary
        return task

    @classmethod
    def setup_dictionary(cls, args: Any, **kwargs: Any) -> tuple[Any, Any]:
        """A pretrained model keeps its own ids, where fairseq would put four symbols before them."""
        if not (args.data and (vocabulary := shared_vocabulary(args.data)).pretrained):
            return super().setup_dictionary(args, **kwargs)
        if args.add_bos_token or args.output_dictionary_size >= 0 or str(args.sample_break_mode) == "complete_doc":
            unsuited = "--add-bos-token, --output-dictionary-size and --sample-break-mode complete_doc"
            raise UserError(f"{args.data} has a pretrained model's ids, which don't go with {unsuited}; remove that")
        return vocabulary.dictionary, vocabulary.dictionary

    @property
    def has_own_ids(self) -> bool:
        return bool(self.alibi_vocabulary and self.alibi_vocabulary.pretrained)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | (make_record(self.alibi_vocabulary) if self.alibi_vocabulary else {})

    def build_model(self, args: Any, from_checkpoint: bool = False) -> Any:
        name = str(getattr(args, "_name", ""))
        if self.has_own_ids and not name.startswith(ARCHITECTURE):
            raise UserError(f"{self.args.data} has a pretrained model's ids, so it needs --arch {ARCHITECTURE}")
        try:
            with out_of_memory_advice("the model's sizes"):
                model = super().build_model(args, from_checkpoint)
        except Exception as error:  # an assertion, a negative size, a cut-off that is no number, a missing package…
            if isinstance(error, UserError) or name.startswith(ARCHITECTURE) or not name.startswith(TRANSFORMERS):
                raise
            flags = {each.name: getattr(args, each.name, None) for each in fields(NetworkConfig)}
            NetworkConfig.from_flags(flags, self.source_dictionary.symbols)  # which has the same settings, and says why
            raise UserError(f"fairseq can't build this model ({first_line(error)}); check the model's flags") from error
        self.fuses_loss = type(model).__module__ == AlibiLanguageModel.__module__
        return model

    def build_criterion(self, args: Any) -> Any:
        criterion = super().build_criterion(args)
        if self.has_own_ids and not isinstance(self.computing(criterion), FusedCrossEntropy):
            raise UserError(f"{self.args.data} has a pretrained model's ids, so it needs --criterion cross_entropy")
        return criterion

    def computing(self, criterion: Any) -> Any:
        """What computes a criterion's loss. The trainer keeps the typed one, whose name checkpoints hold."""
        if self.fuses_loss and type(criterion) in (CrossEntropyCriterion, AdaptiveLoss):
            return FusedCrossEntropy(self, criterion.sentence_avg)
        return criterion

    def load_dataset(self, split: str, epoch: int = 1, combine: bool = False, **kwargs: Any) -> None:
        """In training, validation reads every shard, and lines that are too long are cut instead of skipped."""
        if self.text is None:
            self._load_shard(split, epoch, combine)
            return
        if split == self.batching.train_subset:
            epochs, max_tokens = [epoch], self.batching.max_tokens
        else:
            folders = dict.fromkeys(part.parent for part in self.text.valid[split])
            epochs = [shard_folders(self.args.data).index(folder) + 1 for folder in folders]
            max_tokens = self.batching.max_tokens_valid
        lines = [self._load_shard(split, each, combine).dataset.dataset for each in epochs]
        samples = self.datasets[split]
        longest = longest_sample(self.args, max_tokens)
        if len(lines) > 1 or (longest and samples.sizes.max() > longest):
            joined = ConcatDataset(lines) if len(lines) > 1 else lines[0]
            length, mode = self.args.tokens_per_sample, self.args.sample_break_mode
            self.datasets[split] = recut(samples, joined, length, mode, longest)

    def _load_shard(self, split: str, epoch: int, combine: bool) -> Any:
        folders = shard_folders(self.args.data)
        folder = folders[(epoch - 1) % len(folders)]
        _check_format(folder / split, self.args.dataset_impl)
        try:
            super().load_dataset(split, epoch, combine)
        except FileNotFoundError:
            raise missing_split(folder, split) from None
        return self.datasets[split]

    def filter_indices_by_size(
        self, indices: Any, dataset: Any, max_positions: Any = None, ignore_invalid_inputs: bool = False
    ) -> Any:
        """No sample of a split is ever skipped."""
        kept, too_long = dataset.filter_indices_by_size(indices, max_positions)
        if len(too_long) and isinstance(dataset, MonolingualDataset):
            raise _too_long(dataset, max_positions, "the model allows", "--max-target-positions")
        if len(too_long) and not ignore_invalid_inputs:
            raise UserError(f"the prompt is longer than this model's {max_positions} positions; shorten it")
        return super().filter_indices_by_size(indices, dataset, max_positions, True) if len(too_long) else kept

    def get_batch_iterator(self, dataset: Any, max_tokens: int | None = None, *args: Any, **kwargs: Any) -> Any:
        if max_tokens and isinstance(dataset, MonolingualDataset) and dataset.sizes.max() > max_tokens:
            raise _too_long(dataset, max_tokens, "a whole batch", "--max-tokens and any --max-tokens-valid")
        prompts = range(len(dataset)) if isinstance(dataset, NestedDictionaryDataset) else ()
        if max_tokens and any(dataset.num_tokens(prompt) > max_tokens for prompt in prompts):
            raise UserError("a prompt is longer than a whole batch; raise --max-tokens")
        return super().get_batch_iterator(dataset, max_tokens, *args, **kwargs)

    def begin_epoch(self, epoch: int, model: Any) -> None:
        if self.text is None and any(is_training_loop(frame.f_globals) for frame, _ in traceback.walk_stack(None)):
            raise UserError(
                "this run would lack the plugin's checks and safe saving; start it with fairseq-train, or with "
                "fairseq.distributed.utils.call_main(cfg, fairseq_cli.train.main) once the plugin is imported"
            )

    def train_step(
        self, sample: dict[str, Any], model: Any, criterion: Any, *args: Any, ignore_grad: bool = False, **kwargs: Any
    ) -> Any:
        """A batch that only keeps a rank in step with the others counts for nothing."""
        criterion = self.computing(criterion)
        loss, size, log = super().train_step(sample, model, criterion, *args, ignore_grad=ignore_grad, **kwargs)
        return (loss, 0, {name: value * 0 for name, value in log.items()}) if ignore_grad else (loss, size, log)

    def valid_step(self, sample: dict[str, Any], model: Any, criterion: Any) -> Any:
        if self.args.add_bos_token:  # <s> is given, so `fairseq-eval-lm` does not count it either
            target, rows = sample["target"].clone(), sample["nsentences"]
            target[:, 0] = PAD
            sample = sample | {"target": target, "ntokens": sample["ntokens"] - rows}
        with out_of_memory_advice("--max-tokens-valid"):
            loss, size, log = super().valid_step(sample, model, self.computing(criterion))
        if not torch.isfinite(loss).all():  # a NaN is neither better nor worse, and would spoil checkpoint_best.pt
            raise UserError("the validation loss is not finite; lower --lr, or use --bf16 instead of --fp16")
        return loss, size, log

    def eval_lm_dataloader(self, *args: Any, **kwargs: Any) -> Any:
        return loader_of_every_token(self, super().eval_lm_dataloader, *args, **kwargs)

    def inference_step(self, *args: Any, **kwargs: Any) -> Any:
        if self.has_own_ids:
            raise UserError("fairseq can't generate with a pretrained model's ids; use `alibi-lm generate`")
        return continue_prompts(self, super().inference_step, *args, **kwargs)

    def build_bpe(self, args: Any) -> Any:
        return _started("--bpe", super().build_bpe, args)

    def build_tokenizer(self, args: Any) -> Any:
        return _started("--tokenizer", super().build_tokenizer, args)


def register() -> None:
    del tasks.TASK_REGISTRY[TASK]
    tasks.register_task(TASK, dataclass=TaskConfig)(AlibiTask)


def _too_long(samples: Any, limit: int, room: str, option: str) -> UserError:
    sizes = f"it has {samples.sizes.max()} tokens, and only {limit} fit"
    return UserError(f"a sample is longer than {room} ({sizes}); raise {option}, or lower --tokens-per-sample")


def _started(option: str, build: Any, args: Any) -> Any:
    try:
        return build(args)
    except Exception as error:  # each tokenizer's library has its own
        cause = first_line(error)
        raise UserError(f"{option} could not start ({cause}); check its package, and its files in --help") from None


def _check_format(prefix: Path, asked: Any) -> None:
    found = asked and infer_dataset_impl(str(prefix))
    readers = {"cached": ("cached", "lazy")}.get(found, (found,))
    if found and str(asked) not in readers and not (found == "raw" and Path(f"{prefix}.idx").is_file()):
        raise UserError(f"{prefix} is in the {found} format; remove --dataset-impl {asked}")
