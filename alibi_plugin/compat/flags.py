"""The flags that a command would ignore or crash on, and why.

`parsing` holds a command line's flags to RULES, if they were typed with another value than their default.
Training holds every setting to RANGES, typed or not, and so `fairseq-hydra-train` gets these too.
"""

import ast
import math
import re
from argparse import Namespace
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from fairseq.criterions import CRITERION_REGISTRY

from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.errors import UserError
from alibi_plugin.network.config import ARCHITECTURE
from alibi_plugin.options import flag

TRANSFORMERS = "transformer_lm"  # how our architectures' names start too; other models give the flags other meanings


class Rule(NamedTuple):
    names: str
    reason: str  # follows the flag in the message, and ends in the remedy
    unless: Callable[[Any, Namespace], Any] = lambda value, settings: False  # of the flag's value and all the others

    def allows(self, value: Any, settings: Namespace) -> bool:
        try:
            return bool(self.unless(value, settings))
        except (
            SyntaxError,
            TypeError,
            ValueError,
        ):  # fairseq leaves a few numbers as text, and overrides can be anything
            return False


def _at_least(least: int, names: str) -> Rule:
    return Rule(names, f"must be at least {least}; change it", lambda value, _: least <= float(value) < math.inf)


def _one_of(name: str, *choices: str, remedy: str = "choose one") -> Rule:
    listed = ", ".join(map(repr, choices))
    return Rule(name, f"is not one of {listed}, which this command honours; {remedy}", lambda v, _: v in choices)


def _needs(other: str, names: str) -> Rule:
    reason = f"does nothing without {flag(other)}; add that, or remove it"
    return Rule(names, reason, lambda _, settings: getattr(settings, other, None) not in (None, 0, "", "none"))


def _searches(settings: Namespace) -> int:
    return sum((settings.sampling, settings.diverse_beam_groups > 0, settings.diversity_rate > 0))


def _is_for_language_models(criterion: str, _: Namespace) -> bool:
    upstream = CRITERION_REGISTRY[criterion].__module__.startswith("fairseq.")
    return not upstream or criterion in ("adaptive_loss", "label_smoothed_cross_entropy")


def _names_owners_of_dropout(text: str, _: Namespace) -> bool:
    from alibi_plugin.models.decoder import DROPOUT_OWNERS  # nothing may register before every patch has been checked

    return set() < set(re.findall(r"\w+", text)) <= DROPOUT_OWNERS.keys()


def _bands_have_width(kind: str, side: str) -> Rule:
    def holds(_: Any, settings: Namespace) -> bool:
        rare_bands = len(re.findall(r"\d+", getattr(settings, f"adaptive_{kind}_cutoff") or ""))
        factor = getattr(settings, f"adaptive_{kind}_factor", None)
        width = getattr(settings, f"decoder_{side}_dim", None) or settings.decoder_embed_dim
        return factor is None or factor**rare_bands <= width

    reason = f"leaves the rarest words vectors of no width; lower --adaptive-{kind}-factor, or use fewer cut-offs"
    return Rule(f"adaptive_{kind}_cutoff adaptive_{kind}_factor", reason, holds)


def _has_a_position_for_bos(_: Any, settings: Namespace) -> bool:
    upstream_table = getattr(settings, "decoder_learned_pos", False) and not settings.arch.startswith(ARCHITECTURE)
    return not upstream_table or (settings.max_target_positions or 0) > settings.tokens_per_sample


def _is_pair_of_decays(text: Any, _: Namespace) -> bool:
    """fairseq would run the text as Python."""
    numbers = re.fullmatch(r"[\[(]?\s*([\d.e-]+)\s*,\s*([\d.e-]+)\s*[\])]?", str(text).strip())
    return numbers is not None and all(0 <= float(each) < 1 for each in numbers.groups())


def _is_text_file(name: str, _: Namespace) -> bool:
    if (path := Path(name)).is_file():  # and not a pipe, which can be read only once
        path.read_text(encoding="utf-8")
    return path.exists() and not path.is_dir()


def _has_ema(path: str, _: Namespace) -> bool:
    return "ema" in read_checkpoint(Path(path), verify=False).get("extra_state", {})


def _lists_layers_once(text: str, _: Namespace) -> bool:
    layers = [int(each) for each in re.split(",", text)] if text else []
    return len(set(layers)) == len(layers) and min(layers, default=0) >= 0


def _share(names: str) -> Rule:
    return Rule(names, "must be at least 0 and below 1; change it", lambda value, _: 0 <= value < 1)


def _positive(names: str) -> Rule:
    return Rule(names, "must be above 0; raise it", lambda value, _: 0 < value < math.inf)


_EVERYWHERE = [
    Rule("scoring pad eos unk", "is for scoring translations; remove it"),
    Rule("self_target past_target", "needs a model that predicts more than the next token; remove it"),
    Rule("use_plasma_view", "needs a part of pyarrow that no longer exists; remove it"),
    Rule("pipeline_model_parallel", "is only for a translation architecture; remove it"),
    Rule("output_dictionary_size", "leaves no room for the 4 special symbols; raise it", lambda v, _: not 0 <= v < 4),
    Rule("seed fixed_validation_seed", "must be between 0 and 2^32 − 1; change it", lambda v, _: 0 <= v < 2**32),
    _at_least(0, "max_tokens batch_size max_tokens_valid batch_size_valid num_workers data_buffer_size"),
    Rule("bpe", "can't be configured in this fairseq; choose another", lambda v, _: v not in ("bytes", "characters")),
    _at_least(1, "log_interval"),
    _one_of("update_epoch_batch_itr", "True", "False", "1", "0"),
    _needs("shorten_method", "shorten_data_split_list"),
]

_INFERENCE = [
    Rule(
        "optimizer lr_scheduler force_anneal lr_shrink warmup_updates curriculum quantization_config_path "
        "validate_interval validate_interval_updates validate_after_updates disable_validation max_valid_steps "
        "model_parallel_size tpu valid_lengths",
        "is read only by fairseq-train; remove it",
    ),
    Rule("amp", "is read only by fairseq-train; use --fp16 or --bf16"),
    Rule("results_path", "would write nothing; redirect the output instead"),
    _one_of("criterion", "cross_entropy", "adaptive_loss", "fused_cross_entropy", remedy="remove it"),
]

_EVAL_LM = [
    Rule("train_subset valid_subset", "is not read; name the split with --gen-subset", lambda v, s: v == s.gen_subset),
    Rule("combine_valid_subsets", "is not read; score each split with --gen-subset"),
    Rule("tokenizer bpe", "is not applied to binarized data; remove it"),
    Rule(
        "num_shards shard_id distributed_world_size distributed_rank",
        "would print one shard's perplexity; use one process, or `alibi-lm eval`",
    ),
    _one_of("post_process", "subword_nmt", "@@ ", "@@", "none", remedy="`alibi-lm eval` scores by word for any other"),
    _at_least(0, "softmax_batch"),
]

_INTERACTIVE = [
    Rule(
        "match_source_len replace_unk sacrebleu print_alignment print_step constraints lm_path lm_weight eos_token "
        "iter_decode_eos_penalty iter_decode_max_iter iter_decode_force_max_iter iter_decode_with_beam "
        "iter_decode_with_external_reranker retain_iter_history decoding_format no_early_stop",
        "does not work with a language model; remove it",
    ),
    Rule("input", "is not a file in UTF-8; check the path, or convert it", _is_text_file),
    Rule("prefix_size", "is not read, as the whole prompt is the prefix; shorten the prompt instead"),
    Rule("score_reference", "has no reference here; use fairseq-eval-lm or `alibi-lm eval`"),
    Rule(
        "train_subset valid_subset gen_subset combine_valid_subsets sample_break_mode shorten_method "
        "shorten_data_split_list num_shards shard_id distributed_world_size distributed_rank",
        "is for binarized splits, and prompts come from --input; remove it",
    ),
    Rule("tokens_per_sample max_target_positions", "limits neither prompt nor output; use --max-len-b"),
    Rule("restore_file continue_once finetune_from_model", "is not read; name the checkpoint with --path"),
    Rule(
        "save_dir reset_dataloader reset_lr_scheduler reset_meters reset_optimizer optimizer_overrides save_interval "
        "save_interval_updates keep_interval_updates keep_interval_updates_pattern keep_last_epochs "
        "keep_best_checkpoints best_checkpoint_metric maximize_best_checkpoint_metric patience",
        "is read only by fairseq-train; remove it",
    ),
    _one_of(
        "post_process", "subword_nmt", "@@ ", "@@", "sentencepiece", "wordpiece", "letter", "silence", "_EOW", "none"
    ),
    _at_least(1, "beam nbest sampling_topk diverse_beam_groups checkpoint_shard_count"),
    _at_least(0, "max_len_a max_len_b min_len no_repeat_ngram_size diversity_rate diverse_beam_strength buffer_size"),
    Rule("temperature", "must be above 0; for the likeliest words, use --beam 1", lambda v, _: 0 < v < math.inf),
    Rule("sampling_topp", "must be above 0 and at most 1; change it", lambda v, _: 0 < v <= 1),
    Rule("lenpen", "must be between −10 and 10; change it", lambda v, _: abs(v) <= 10),
    Rule("unkpen", "must be a number; change it", lambda v, _: v > -math.inf),
    Rule("nbest", "is more than --beam finds; raise --beam", lambda v, s: v <= s.beam),
    Rule("batch_size", "is more than --buffer-size reads; raise that", lambda v, s: v <= max(s.buffer_size, 1)),
    Rule("sampling", "draws --beam texts; set --nbest to the same number", lambda _, s: s.nbest == s.beam),
    _needs("sampling", "sampling_topk sampling_topp"),
    Rule("sampling_topk", "is ignored beside --sampling-topp; remove one", lambda _, s: s.sampling_topp <= 0),
    Rule("diverse_beam_groups diversity_rate", "can't go with another search; keep one", lambda _, s: _searches(s) < 2),
    Rule("diverse_beam_groups", "must divide --beam; change one", lambda v, s: s.beam % v == 0),
    Rule("diverse_beam_strength", "needs --diverse-beam-groups; add that", lambda _, s: s.diverse_beam_groups > 0),
    Rule("lenpen", "is ignored beside --unnormalized; remove one", lambda _, s: not s.unnormalized),
    _needs("retain_dropout", "retain_dropout_modules"),
    Rule(
        "retain_dropout_modules",
        "is unknown; choose from TransformerDecoder, TransformerDecoderLayerBase, MultiheadAttention, AdaptiveSoftmax",
        _names_owners_of_dropout,
    ),
]

_TRAIN = [
    Rule("gen_subset", "is not read in training; use --valid-subset"),
    Rule("num_shards shard_id", "is not read in training; list the shards' folders, parted by colons"),
    Rule("tpu", "needs torch_xla; install it, or remove the flag", lambda *_: find_spec("torch_xla")),
    Rule("profile quant_noise_scalar", "needs a CUDA device; remove it", lambda *_: torch.cuda.is_available()),
    Rule("wandb_project", "needs wandb; run: pip install wandb", lambda *_: find_spec("wandb")),
    Rule("aim_repo", "needs aim; run: pip install aim", lambda *_: find_spec("aim")),
    Rule("azureml_logging", "needs azureml; run: pip install azureml-core", lambda *_: find_spec("azureml")),
    Rule("model_parallel_size", "needs Megatron, which fairseq's package lacks; use --zero-sharding os"),
    Rule("quantization_config_path", "is not a file; check the path", lambda v, _: Path(v).is_file()),
    Rule("log_file", "is in no folder; make one", lambda v, s: Path(v).parent.is_dir()),
    Rule("add_bos_token", "needs one more learned position; raise --max-target-positions", _has_a_position_for_bos),
    Rule(
        "output_dictionary_size",
        "can't shrink a softmax that --share-decoder-input-output-embed ties to the input; remove one",
        lambda _, s: not getattr(s, "share_decoder_input_output_embed", False),
    ),
    Rule("criterion", "is not for language models; use cross_entropy", _is_for_language_models),
    Rule(
        "criterion",
        "can't run under the default --ddp-backend; add --ddp-backend legacy_ddp",
        lambda v, s: v != "adaptive_loss" or s.ddp_backend not in ("c10d", "pytorch_ddp"),
    ),
    _share("label_smoothing"),
    Rule("ignore_prefix_size", "would still count the ignored tokens, and log too low a loss; remove it"),
    Rule("pad_to_fixed_bsz", "would count padding under --sentence-avg; remove one", lambda _, s: not s.sentence_avg),
    Rule("valid_subset", "can't go with --combine-valid-subsets; remove one", lambda _, s: not s.combine_valid_subsets),
    _needs("batch_size", "pad_to_fixed_bsz"),
    Rule(
        "shorten_data_split_list",
        "names a split that is not loaded; list those of --train-subset and --valid-subset",
        lambda v, s: set(v.split(",")) <= {s.train_subset, *s.valid_subset.split(","), "test"},
    ),
    _at_least(0, "validate_interval_updates validate_after_updates max_valid_steps curriculum"),
]

_MODEL = [
    _at_least(1, "decoder_layers decoder_embed_dim decoder_ffn_embed_dim decoder_attention_heads"),
    _at_least(1, "decoder_input_dim decoder_output_dim max_target_positions quant_noise_pq_block_size"),
    _share("dropout attention_dropout activation_dropout relu_dropout adaptive_softmax_dropout decoder_layerdrop"),
    _share("quant_noise_pq quant_noise_scalar"),
    _positive("adaptive_input_factor adaptive_softmax_factor"),
    Rule("decoder_layers_to_keep", "must list layers from 0, each once; write them as in 0,2,4", _lists_layers_once),
    Rule("scale_attn scale_fc scale_heads scale_resids", "is not supported, and would build nothing; remove it"),
    Rule(
        "relu_dropout",
        "gives way to this model's --activation-dropout; set that instead",
        lambda v, s: getattr(s, "activation_dropout", 0) in (0, v),
    ),
    Rule(
        "decoder_learned_pos",
        "contradicts --no-token-positional-embeddings; remove one",
        lambda _, s: not getattr(s, "no_token_positional_embeddings", False),
    ),
    Rule(
        "share_decoder_input_output_embed",
        "can't tie an adaptive softmax; use --tie-adaptive-weights",
        lambda _, s: not getattr(s, "adaptive_softmax_cutoff", None) or getattr(s, "tie_adaptive_weights", False),
    ),
    _needs("adaptive_input", "adaptive_input_cutoff adaptive_input_factor"),
    _needs("adaptive_softmax_cutoff", "adaptive_softmax_dropout adaptive_softmax_factor"),
    _bands_have_width("input", "input"),
    _bands_have_width("softmax", "output"),
    _needs("tie_adaptive_weights", "tie_adaptive_proj"),
    _needs("character_embeddings", "character_filters character_embedding_dim char_embedder_highway_layers"),
    _needs("base_layers", "base_sublayers base_shuffle"),
    _needs("quant_noise_pq", "quant_noise_pq_block_size"),
]

_FIXED_BY_TRAINING = "_name share_decoder_input_output_embed tie_adaptive_weights tie_adaptive_proj"

RULES = {
    "fairseq-eval-lm": _EVERYWHERE + _INFERENCE + _EVAL_LM,
    "fairseq-interactive": _EVERYWHERE + _INFERENCE + _INTERACTIVE,
    "fairseq-train": _EVERYWHERE + _TRAIN,
    TRANSFORMERS: _MODEL,
    "--model-overrides": [Rule(_FIXED_BY_TRAINING, "can't change after training; remove it"), *_MODEL],
}

RANGES = [
    _at_least(0, "lr weight_decay clip_norm max_update max_epoch stop_time_hours warmup_updates min_lr lr_shrink"),
    _at_least(0, "end_learning_rate save_interval_updates ema_start_update num_workers"),
    _at_least(1, "update_freq save_interval log_interval validate_interval ema_update_freq distributed_world_size"),
    _at_least(1, "fp16_init_scale fp16_scale_window required_batch_size_multiple"),
    _positive("adam_eps adamax_eps t_mult"),
    _share("momentum ema_decay"),
    Rule("stop_min_lr warmup_init_lr", "must be a number; change it", lambda v, _: math.isfinite(v)),
    Rule("adam_betas adamax_betas", "must be two numbers from 0 to below 1, as in '(0.9, 0.98)'", _is_pair_of_decays),
    Rule("max_tokens max_tokens_valid batch_size batch_size_valid", "must be at most 2^31 − 1", lambda v, _: v < 2**31),
    Rule(
        "seed",
        "plus the updates must stay below 2^32; lower it",
        lambda v, s: 0 <= v < 2**32 - (s.max_update or 2**30) - 1,
    ),
    Rule("keep_interval_updates_pattern", "must be −1 or at least 1; change it", lambda v, _: v == -1 or v > 0),
    Rule(
        "optimizer_overrides",
        "is not a plain dictionary; write it as \"{'lr': 0.1}\"",
        lambda v, _: isinstance(ast.literal_eval(v), dict),
    ),
    Rule("write_checkpoints_asynchronously", "can leave half a checkpoint; remove it", lambda v, _: not v),
    Rule(
        "patience",
        "never ends a run with --disable-validation; remove one",
        lambda v, s: v <= 0 or not s.disable_validation,
    ),
    Rule("ema_seed_model", "has no EMA weights; give a checkpoint of a run with --store-ema", _has_ema),
    Rule(
        "checkpoint_suffix",
        "would break the names of --keep-best-checkpoints; choose one without an underscore",
        lambda v, s: "_" not in v or s.keep_best_checkpoints <= 0,
    ),
    Rule(
        "save_dir restore_file finetune_from_model continue_once",
        "is not a local path; copy or mount it",
        lambda v, _: "://" not in v,
    ),
]


def enforce(rules: list[Rule], spellings: dict[str, str], settings: Namespace) -> None:
    """Refuses the first setting that breaks a rule, among those whose `spellings` for a message are given."""
    for rule in rules:
        for name in filter(spellings.__contains__, rule.names.split()):
            given = getattr(settings, name)
            by_epoch = name in ("lr", "update_freq") and not isinstance(given, int | float)
            for value in given if by_epoch else [given]:
                if not rule.allows(value, settings):
                    shown = spellings[name] if isinstance(value, bool) else f"{spellings[name]} {value}"
                    raise UserError(f"{shown} {rule.reason}")
