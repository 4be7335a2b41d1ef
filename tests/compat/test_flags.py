"""The flags of fairseq's commands: which are refused in one line, and the results of those that we patch."""

import contextlib
import io
import logging
import math
import re
import shutil
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from fairseq import options
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq_cli import interactive
from helpers import (
    ADAPTIVE,
    UPSTREAM_WIDTHS,
    alibi_lm,
    altered,
    assert_same_weights,
    fairseq_eval_lm,
    fairseq_train,
    parsed,
    run_fairseq_train,
    upstream_preprocess,
    weights,
    words_of,
)
from oracles import naive_losses, perplexity

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.compat.flags import RULES, TRANSFORMERS
from alibi_plugin.data.corpus import read_split
from alibi_plugin.network.config import DECLARATIONS

UPSTREAM = f"--arch transformer_lm {UPSTREAM_WIDTHS}"
UPSTREAM_ADAPTIVE = f"{UPSTREAM} {ADAPTIVE} --criterion adaptive_loss --ddp-backend legacy_ddp"
MODELS = pytest.mark.parametrize("kind", ["", ADAPTIVE, UPSTREAM], ids=["plain", "adaptive", "upstream"])
COMMANDS = {
    "fairseq-eval-lm": (options.get_eval_lm_parser, "--path absent.pt"),
    "fairseq-interactive": (options.get_interactive_generation_parser, "--path absent.pt"),
    "fairseq-train": (options.get_training_parser, "--arch transformer_lm_alibi --optimizer sgd --max-tokens 9"),
}

# The audit: a flag is listed here, or else a rule in compat/flags.py must refuse it. The lists come from reading
# fairseq's source, and this file runs only some of their flags. A listed flag may still be bounded by a rule.
RUNNING = """help no_progress_bar log_interval log_format log_file aim_repo aim_run_hash tensorboard_logdir
    wandb_project azureml_logging seed cpu user_dir empty_cache_freq all_gather_list_size profile reset_logging
    suppress_crashes plasma_path num_workers data_buffer_size required_seq_len_multiple
    fp16_no_flatten_grads on_cpu_convert_precision"""
LOSS_SCALING = """fp16_init_scale fp16_scale_window fp16_scale_tolerance min_loss_scale threshold_loss_scale
    amp_batch_retries amp_init_scale amp_scale_window"""
BATCHING = """required_batch_size_multiple max_tokens_valid batch_size_valid fixed_validation_seed grouped_shuffling
    update_epoch_batch_itr update_ordered_indices_seed ignore_unused_valid_subsets pad_to_fixed_length pad_to_fixed_bsz
    skip_invalid_size_inputs_valid_test"""
PROCESSES = """distributed_num_procs distributed_backend distributed_init_method distributed_port device_id
    distributed_no_spawn ddp_backend ddp_comm_hook bucket_cap_mb fix_batches_to_gpus find_unused_parameters
    gradient_as_bucket_view fast_stat_sync heartbeat_timeout broadcast_buffers slowmo_momentum slowmo_base_algorithm
    localsgd_frequency nprocs_per_node pipeline_balance pipeline_devices pipeline_chunks pipeline_encoder_balance
    pipeline_encoder_devices pipeline_decoder_balance pipeline_decoder_devices pipeline_checkpoint zero_sharding
    no_reshard_after_forward fp32_reduce_scatter cpu_offload use_sharded_state not_fsdp_flatten_parameters"""
NOT_SAVING = """no_save no_epoch_checkpoints no_last_checkpoints no_save_optimizer_state
    load_checkpoint_on_all_dp_ranks write_checkpoints_asynchronously"""
INERT_IN_INFERENCE = f"{RUNNING} {LOSS_SCALING} {BATCHING} {PROCESSES} quiet"
HARMLESS = {
    "fairseq-eval-lm": f"{INERT_IN_INFERENCE} max_target_positions",
    "fairseq-interactive": f"{INERT_IN_INFERENCE} {NOT_SAVING} dataset_impl no_beamable_mm",
    "fairseq-train": RUNNING,
}
ALWAYS = """data task fp16 bf16 memory_efficient_fp16 memory_efficient_bf16 max_tokens batch_size add_bos_token
    future_target output_dictionary_size criterion"""
SAMPLES = "tokens_per_sample sample_break_mode shorten_method shorten_data_split_list dataset_impl"
OUR_MODEL_FLAGS = " ".join(name for name, declared in DECLARATIONS.items() if declared.help)
READ = {
    "fairseq-eval-lm": f"""{ALWAYS} {SAMPLES} path model_overrides gen_subset post_process output_word_probs
        output_word_stats context_window softmax_batch""",
    "fairseq-interactive": f"""{ALWAYS} path model_overrides post_process tokenizer bpe beam nbest max_len_a max_len_b
        min_len unnormalized lenpen unkpen no_repeat_ngram_size sampling sampling_topk sampling_topp temperature
        diverse_beam_groups diverse_beam_strength diversity_rate retain_dropout retain_dropout_modules no_seed_provided
        checkpoint_suffix checkpoint_shard_count buffer_size input""",
    "fairseq-train": f"""{ALWAYS} {SAMPLES} {LOSS_SCALING} {BATCHING} amp tpu quantization_config_path tokenizer bpe
        optimizer lr_scheduler force_anneal lr_shrink warmup_updates max_target_positions train_subset valid_subset
        combine_valid_subsets validate_interval validate_interval_updates validate_after_updates disable_validation
        max_valid_steps curriculum label_smoothing report_accuracy arch activation_fn dropout attention_dropout
        activation_dropout relu_dropout decoder_embed_dim decoder_output_dim decoder_input_dim decoder_ffn_embed_dim
        decoder_layers decoder_attention_heads decoder_normalize_before no_decoder_final_norm adaptive_softmax_cutoff
        adaptive_softmax_dropout adaptive_softmax_factor no_token_positional_embeddings share_decoder_input_output_embed
        adaptive_input adaptive_input_factor adaptive_input_cutoff tie_adaptive_weights tie_adaptive_proj
        decoder_learned_pos layernorm_embedding no_scale_embedding checkpoint_activations offload_activations
        decoder_layerdrop decoder_layers_to_keep quant_noise_pq quant_noise_pq_block_size min_params_to_wrap momentum
        weight_decay valid_lengths {OUR_MODEL_FLAGS}""",
}
REFUSED_BY_THE_MODEL = {"character_embeddings", "base_layers", "decoder_xformers_att_config", "quant_noise_scalar"}
NOT_ABOUT_LANGUAGE_MODELS = {"distributed_training", "optimization", "checkpoint", "EMA configuration"}


def parse(command, *flags):
    make, needed = COMMANDS[command]
    parser = make()
    options.parse_args_and_arch(parser, words_of("data --task language_modeling", needed, *flags))
    return parser


def another_value(action):
    if action.nargs == 0:
        return []
    if action.choices:
        return [next(choice for choice in action.choices if choice not in (action.default, "bert_score"))]
    return ["3" if action.default != 3 else "4"]


@pytest.mark.parametrize("command", COMMANDS)
def test_every_flag_that_is_not_listed_is_really_refused(command):
    training = command == "fairseq-train"
    extra = "--criterion label_smoothed_cross_entropy" if training else ""
    groups = parse(command, extra)._action_groups
    groups = [group for group in groups if not (training and group.title in NOT_ABOUT_LANGUAGE_MODELS)]
    accepted = {*READ[command].split(), *HARMLESS[command].split(), *(REFUSED_BY_THE_MODEL if training else ())}
    others = [action for group in groups for action in group._group_actions if action.dest not in accepted]
    assert others
    for action in others:
        with pytest.raises(UserError, match=f"^{action.option_strings[0]} .*; "):
            parse(command, extra, action.option_strings[0], *another_value(action))


@pytest.mark.parametrize("command", COMMANDS)
def test_every_rule_names_a_real_flag(command):
    parser = parse(command, "--criterion label_smoothed_cross_entropy" if command == "fairseq-train" else "")
    rules = RULES[command] + (RULES[TRANSFORMERS] if command == "fairseq-train" else [])
    assert {name for rule in rules for name in rule.names.split()} <= {each.dest for each in parser._actions}


@pytest.mark.parametrize("name", sorted(REFUSED_BY_THE_MODEL))
def test_our_model_refuses_what_it_does_not_build(corpus, tmp_path, name):
    option, value = "--" + name.replace("_", "-"), {"character_embeddings": "", "quant_noise_scalar": "0.1"}
    with pytest.raises(UserError, match=option):
        fairseq_train(corpus, tmp_path, option, value.get(name, "1"))


@pytest.mark.parametrize(
    ("command", "listed"),
    [
        ("fairseq-eval-lm", "--add-bos-token"),
        ("fairseq-interactive", "--add-bos-token"),
        ("fairseq-train", "--kv-heads"),
    ],
)
def test_help_lists_the_flags_of_the_task_and_the_model(capsys, command, listed):
    with pytest.raises(SystemExit) as stop:
        parsed(COMMANDS[command][0], ["--user-dir", "alibi_plugin", "--help"])
    assert stop.value.code == 0
    assert listed in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "flags", "message"),
    [
        ("eval-lm", "--post-process sentencepiece", "alibi-lm eval"),
        ("eval-lm", "--criterion label_smoothed_cross_entropy", "remove it"),
        ("eval-lm", "--softmax-batch -1", "at least 0"),
        ("eval-lm", "--fp16 --bf16", "remove one"),
        ("eval-lm", "--model-overrides {'a':", "not a plain dictionary"),
        ("eval-lm", "--model-overrides print(1)", "not a plain dictionary"),
        ("eval-lm", "--model-overrides {'tokens_per_sample':99}", "add --tokens-per-sample 99"),
        ("interactive", "--nbest 6", "raise --beam"),
        ("interactive", "--bpe bytes", "choose another"),
        ("interactive", "--beam 0", "at least 1"),
        ("interactive", "--sampling", "set --nbest"),
        ("interactive", "--sampling-topk 5", "without --sampling"),
        ("interactive", "--sampling --beam 1 --sampling-topk 5 --sampling-topp 0.5", "ignored beside"),
        ("interactive", "--sampling --beam 1 --diversity-rate 1", "another search"),
        ("interactive", "--diverse-beam-groups 2", "must divide --beam"),
        ("interactive", "--temperature 0", "above 0"),
        ("interactive", "--unnormalized --lenpen 2", "ignored beside"),
        ("interactive", "--batch-size 2", "--buffer-size"),
        ("interactive", "--input absent.txt", "not a file"),
        ("train", "--decoder-input-dim -8", "at least 1"),
        ("train", "--decoder-layerdrop 1", "below 1"),
        ("train", "--max-tokens-valid many", "at least 0"),
        ("train", "--output-dictionary-size 2", "special symbols"),
        ("train", "--decoder-layers-to-keep 0,0", "each once"),
        ("train", "--adaptive-input-cutoff 20", "without --adaptive-input"),
        ("train", "--adaptive-softmax-cutoff 9,20 --adaptive-softmax-factor 99", "no width"),
        ("train", "--arch transformer_lm_alibi_wiki103 --relu-dropout 0.2", "gives way"),
        ("train", "--arch transformer_lm --decoder-learned-pos --add-bos-token", "one more learned position"),
        ("train", "--criterion masked_lm", "not for language models"),
        ("train", "--criterion adaptive_loss", "legacy_ddp"),
        ("train", "--pad-to-fixed-bsz", "without --batch-size"),
        ("train", "--shorten-method truncate --shorten-data-split-list trian", "not loaded"),
    ],
)
def test_bad_values_are_refused(command, flags, message):
    with pytest.raises(UserError, match=message):
        parse(f"fairseq-{command}", flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--task language_modeling", "--arch is missing"),
        ("--arch transformer_lm_alibi", "add --task language_modeling"),
        ("--task language_modeling --arch transformer_lm_alibi", "needs a batch size"),
        ("--task language_modeling --arch transformer_lm_alibi --batch-size 2", "needs an optimizer"),
    ],
)
def test_a_missing_flag_is_named(corpus, flags, message):
    with pytest.raises(UserError, match=message):
        run_fairseq_train(words_of(corpus, flags))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--max-tokens 8", "only 8 fit"),
        ("--max-tokens-valid 8", "longer than a whole batch"),
        ("--dataset-impl lazy", "in the mmap format"),
        ("--decoder-layers-to-keep 1", "no model to prune"),
        (f"{UPSTREAM} --max-target-positions 8", "only 8 fit"),
        (f"{UPSTREAM} --decoder-attention-heads 5", "must be a multiple"),
        (f"{UPSTREAM} --adaptive-input --adaptive-input-cutoff 40,20", "increasing order"),
        (f"{UPSTREAM_ADAPTIVE} --criterion label_smoothed_cross_entropy", "label smoothing can't"),
    ],
)
def test_training_refuses(corpus, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        fairseq_train(corpus, tmp_path, flags)


def losses(checkpoint, data, length=16, stride=None):
    return naive_losses(alibi_plugin.load(checkpoint).model, read_split(data, "valid").ids, length, stride or length)


def scored(data, checkpoint, *flags):
    return pytest.approx(fairseq_eval_lm(data, checkpoint, "--tokens-per-sample 16", *flags), rel=2e-5)


def prepared(folder, text, *flags):
    (folder / "text").write_text(text)
    alibi_lm(
        "prepare", folder / "text", "--valid", folder / "text", "--tokenizer none --destdir", folder / "data", *flags
    )
    return folder / "data"


@MODELS
@pytest.mark.parametrize(
    "flags",
    [
        "--sample-break-mode none --max-sentences 1 --softmax-batch 7 --max-tokens 16 --max-target-positions 16 "
        "--model-overrides {'max_tokens':16,'tokens_per_sample':16,'max_target_positions':16}",
        "--pad-to-fixed-length --pad-to-fixed-bsz --batch-size 7 --criterion adaptive_loss --future-target --seed 5",
    ],
    ids=["published", "padded"],
)
def test_flags_that_leave_the_perplexity_alone(corpus, trained, kind, flags):
    expected = perplexity(losses(trained(kind), corpus, stride=11))
    assert expected == scored(corpus, trained(kind), "--context-window 5", flags)


@pytest.mark.parametrize("kind", [ADAPTIVE, UPSTREAM], ids=["ours", "mixed"])
def test_an_ensemble_averages_probabilities(corpus, trained, kind):
    members = trained(), trained(kind)
    mixed = sum((-losses(each, corpus)).exp() for each in members) / 2
    assert perplexity(-mixed.log()) == scored(corpus, Path(":".join(map(str, members))))


def test_word_probabilities_and_statistics(corpus, trained, caplog):
    caplog.set_level(logging.INFO)
    scored(corpus, trained(), "--output-word-probs --output-word-stats")
    printed, expected = re.findall(r"(\S+) \[(-[\d.]+)\]", caplog.text), losses(trained(), corpus)
    assert [-float(value) for _, value in printed] == pytest.approx(expected.tolist(), abs=1e-4)
    count, total = re.search(r" </s>\t(\d+)\t(\S+)\tFalse", caplog.text).groups()
    ends = expected[read_split(corpus, "valid").ids == 2]
    assert (int(count), -float(total)) == (len(ends), pytest.approx(ends.sum().item(), rel=1e-5))


@pytest.mark.parametrize("bos", ["", "--add-bos-token"])
def test_remove_bpe_counts_each_word_once_wherever_samples_end(tmp_path, caplog, bos):
    data = prepared(tmp_path, "un@@ load@@ ing the bar@@ ge\n" * 30)  # 7 tokens, and 4 words with the line's end
    checkpoint = fairseq_train(data, tmp_path / "run", bos)
    caplog.set_level(logging.INFO)
    for length in ("--tokens-per-sample 2", "--tokens-per-sample 5 --batch-size 4"):
        per_token = fairseq_eval_lm(data, checkpoint, bos, length)
        assert per_token ** (7 / 4) == scored(data, checkpoint, bos, length, "--output-word-probs --remove-bpe")
    assert set(re.findall(r"(\S+) \[-[\d.]+\]", caplog.text)) == {"unloading", "the", "barge", "</s>"}


def test_remove_bpe_is_refused_for_other_subwords(tmp_path):
    data = prepared(tmp_path, "▁the ▁bar ge\n" * 30)
    with pytest.raises(UserError, match="knows only subwords that end in @@"):
        scored(data, fairseq_train(data, tmp_path / "run"), "--remove-bpe")


def test_complete_doc_scores_each_document_by_itself(corpus, trained, tmp_path):
    (tmp_path / "text").write_text("w1 w2\nw3\n\nw4 w5 w6\n\n\nw7\n")
    upstream_preprocess(
        "--validpref", tmp_path / "text", "--srcdict", corpus / "dict.txt", "--destdir", tmp_path / "data"
    )
    ids, model = read_split(tmp_path / "data", "valid").ids, alibi_plugin.load(trained()).model
    naive = torch.cat([naive_losses(model, document, 16, 16) for document in (ids[:5], ids[6:10], ids[12:])])
    assert perplexity(naive) == scored(tmp_path / "data", trained(), "--sample-break-mode complete_doc")


def test_a_split_that_is_spread_over_shards_is_refused(texts, corpus, trained, tmp_path):
    alibi_lm("prepare", texts, "--tokenizer none --shards 2 --destdir", tmp_path / "data")
    shards = Path(f"{tmp_path}/data/shard0:{tmp_path}/data/shard1")
    with pytest.raises(UserError, match="shard0's part of 'train'"):
        scored(shards, trained(), "--gen-subset train")
    assert perplexity(losses(trained(), corpus)) == scored(shards, trained())


@pytest.mark.parametrize("form", ["raw", "lazy", "cached"])
def test_other_formats_train_and_score_alike(texts, corpus, tmp_path, form):
    data, splits = tmp_path / "data", ("--trainpref", texts / "train.txt", "--validpref", texts / "valid.txt")
    upstream_preprocess(*splits, "--srcdict", corpus / "dict.txt", "--destdir", data, "--dataset-impl", form)
    if form == "raw":
        with pytest.raises(UserError, match=r"valid.None-None; rename it to valid"):
            fairseq_train(data, tmp_path / "run", "--dataset-impl raw")
        for path in data.glob("*.None-None"):
            path.rename(path.with_suffix(""))
    checkpoint = fairseq_train(data, tmp_path / "run", "--dataset-impl", form)
    assert_same_weights(checkpoint, fairseq_train(corpus, tmp_path / "usual"))
    assert perplexity(losses(checkpoint, corpus)) == scored(data, checkpoint)


@torch.no_grad()
def log_probs_along(model, ids):
    """(T + 1, V): before each token, and after the last."""
    return model.get_normalized_probs(model(torch.tensor([[2, *ids]])), log_probs=True)[0]


def as_fairseq_model(checkpoint):
    return TransformerLanguageModel.from_pretrained(str(checkpoint.parent), checkpoint.name).models[0]


def test_a_small_output_dictionary_changes_the_targets_alone(corpus, trained, tmp_path):
    flag = "--output-dictionary-size 20"
    checkpoint, ids = trained(flag), read_split(corpus, "valid").ids.astype(int)
    naive = -log_probs_along(as_fairseq_model(checkpoint), ids)[np.arange(len(ids)), np.where(ids < 20, ids, 3)]
    assert perplexity(naive) == scored(corpus, checkpoint, flag, "--tokens-per-sample 1000")
    with pytest.raises(UserError, match=f"trained with {flag}"):
        scored(corpus, checkpoint)
    with pytest.raises(UserError, match="beyond --output-dictionary-size"):
        continued(corpus, checkpoint, [(corpus / "dict.txt").read_text().split()[80]], flag)


def without_first_layer(state):
    kept = {name: value for name, value in state["model"].items() if ".layers.0." not in name}
    state["model"] = {name.replace(".layers.1.", ".layers.0."): value for name, value in kept.items()}


@pytest.mark.parametrize("kind", ["", UPSTREAM], ids=["ours", "upstream"])
def test_a_pruned_model_scores_trains_and_resumes(corpus, trained, tmp_path, kind):
    by_hand = altered(trained(kind), tmp_path / "pruned.pt", without_first_layer)
    expected = perplexity(losses(by_hand, corpus))
    assert expected == scored(corpus, trained(kind), "--model-overrides {'decoder_layers_to_keep':'1'}")
    assert expected == scored(corpus, by_hand)  # which records two layers, as upstream fairseq's would
    flags = (kind, "--finetune-from-model", trained(kind), "--decoder-layers-to-keep")
    whole = fairseq_train(corpus, tmp_path / "whole", *flags, "1")
    fairseq_train(corpus, tmp_path / "parts", *flags, "1 --max-update 2")
    assert_same_weights(whole, fairseq_train(corpus, tmp_path / "parts", *flags, "1"))
    assert torch.load(whole)["cfg"]["model"]["decoder_layers"] == 1
    assert not any(".layers.1." in name for name in weights(whole))
    assert perplexity(losses(whole, corpus)) == scored(corpus, whole)
    with pytest.raises(UserError, match="names layer 5; choose from 0 to 1"):
        fairseq_train(corpus, tmp_path / "bad", *flags, "0,5")


@pytest.mark.parametrize(
    "text", ["{'attention_window':3}", "dict(attention_window=3)", "{'model':{'attention_window':3}}"]
)
def test_an_override_applies_even_if_the_checkpoint_lacks_its_key(corpus, trained, tmp_path, text):
    older = altered(trained(), tmp_path / "older.pt", lambda state: state["cfg"]["model"].pop("attention_window"))
    narrow = altered(trained(), tmp_path / "narrow.pt", lambda state: state["cfg"]["model"].update(attention_window=3))
    assert perplexity(losses(narrow, corpus)) == scored(corpus, older, "--model-overrides", text)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("{'atention_window':3}", "has no setting for"),
        ("{'sample_break_mode':'eos'}", "use the flag --sample-break-mode"),
        ("{'decoder_embed_dim':64}", "does not fit the checkpoint"),
        ("{'qk_norm':'x'}", "does not fit the checkpoint"),
        ("{'dropout':'x'}", "at least 0 and below 1"),
        ("{'share_decoder_input_output_embed':True}", "can't change after training"),
        ("{'decoder_layers_to_keep':'0,5'}", "names layer 5"),
    ],
)
def test_bad_overrides_are_refused(corpus, trained, text, message):
    with pytest.raises(UserError, match=message):
        scored(corpus, trained(), "--model-overrides", text)


def continued(data, checkpoint, prompts, *flags):
    """Each hypothesis of fairseq-interactive: its score and its tokens' in nats, and its words."""
    words = words_of(data, "--task language_modeling --max-len-b 8 --beam 1 --path", checkpoint, *flags)
    with (
        mock.patch.object(sys, "stdin", io.StringIO("\n".join(prompts))),
        contextlib.redirect_stdout(io.StringIO()) as out,
    ):
        interactive.main(parsed(options.get_interactive_generation_parser, words))
    found = re.findall(r"^H-\d+\t(\S+)\t(.*)\nD-.*\nP-\d+\t(.*)$", out.getvalue(), re.M)
    return [
        (float(score) * math.log(2), [float(each) * math.log(2) for each in scores.split()], text.split())
        for score, text, scores in found
    ]


def replayed(checkpoint, words, temperature=1.0):
    """The ids of a hypothesis with its end, and the distribution that each was chosen from."""
    model = alibi_plugin.load(checkpoint).model
    ids = [model.decoder.dictionary.index(word) for word in words]
    return [*ids, 2], (log_probs_along(model, ids) / temperature).log_softmax(-1)


@MODELS
@pytest.mark.parametrize("size", [1, 2, 3])
def test_no_repeat_ngram_size_takes_the_best_word_that_repeats_nothing(corpus, trained, kind, size):
    ((_, _, words),) = continued(
        corpus, trained(kind), ["w1 w2 w1 w2 w1"], f"--min-len 13 --no-repeat-ngram-size {size}"
    )
    ids, log_probs = replayed(trained(kind), words)
    assert words[:5] == ["w1", "w2", "w1", "w2", "w1"]
    for place in range(5, 13):
        seen = {tuple(ids[start : start + size]) for start in range(place - size + 1)}
        ranked = (word for word in log_probs[place].argsort(descending=True).tolist() if word > 2)
        assert ids[place] == next(word for word in ranked if (*ids[place - size + 1 : place], word) not in seen)


@pytest.mark.parametrize("kind", ["", ADAPTIVE, UPSTREAM_ADAPTIVE], ids=["plain", "adaptive", "upstream adaptive"])
@pytest.mark.parametrize(("temperature", "top"), [(0.5, 3), (0.01, 999)])
def test_sampling_draws_from_the_tempered_distribution(corpus, trained, kind, temperature, top):
    flags = f"--sampling --beam 2 --nbest 2 --min-len 10 --temperature {temperature} --sampling-topk {top}"
    hypotheses = continued(corpus, trained(kind), ["w1 w2"], flags)
    assert len(hypotheses) == 2
    for _, scores, words in hypotheses:
        ids, log_probs = replayed(trained(kind), words, temperature)
        assert scores == pytest.approx(log_probs[range(len(ids)), ids].tolist(), abs=2e-4 / temperature)
        assert all((log_probs[place, 3:] > log_probs[place, ids[place]]).sum() < top for place in range(2, 10))


@pytest.mark.parametrize(("flags", "power"), [("", 1), ("--lenpen 2", 2), ("--unnormalized", 0)])
def test_beam_search_reports_the_models_scores(corpus, trained, flags, power):
    hypotheses = continued(corpus, trained(), ["w1 w2"], "--beam 3 --nbest 3", flags)
    assert len({tuple(words) for _, _, words in hypotheses}) == 3
    for score, _, words in hypotheses:
        ids, log_probs = replayed(trained(), words)
        assert score == pytest.approx(log_probs[range(len(ids)), ids].sum().item() / len(ids) ** power, abs=1e-4)


def test_searches_at_their_limits_are_greedy(corpus, trained):
    def texts(flags):
        return [words for _, _, words in continued(corpus, trained(), ["w1 w2"], "--min-len 10", flags)]

    greedy = texts("")
    assert texts("--sampling --sampling-topp 0.001") == greedy
    assert texts("--diversity-rate 9") == greedy
    first, second = texts("--beam 2 --nbest 2 --diverse-beam-groups 2 --diverse-beam-strength 9")
    assert [first] == greedy
    assert second[:2] == first[:2]
    assert second[2] != first[2]
    assert texts("--unkpen -99") == [["w1", "w2", *["<unk>"] * 8]]


def test_the_penalty_for_unknown_words_spares_the_prompt(corpus, trained):
    ((_, scores, words),) = continued(corpus, trained(), ["w1 unheard"], "--unkpen inf")
    ids, log_probs = replayed(trained(), words)
    assert [place for place, word in enumerate(words) if word == "<unk>"] == [1]
    assert scores == pytest.approx(log_probs[range(len(ids)), ids].tolist(), abs=2e-4)


@pytest.mark.parametrize("kind", ["", UPSTREAM], ids=["ours", "upstream"])
def test_retain_dropout_applies_to_the_named_modules(corpus, trained, kind):
    def scores(flags):
        return continued(corpus, trained(kind), ["w1 w2 w3"], flags)[0][1][:3]

    only = "--retain-dropout --retain-dropout-modules"
    assert scores("--retain-dropout") != scores("") != scores(f"{only} TransformerDecoder")
    assert scores(f"{only} MultiheadAttention") == scores("")  # whose rate is 0
    with pytest.raises(UserError, match="--retain-dropout-modules"):
        scores(f"{only} Decoder")


def test_a_word_that_remove_bpe_printed_is_still_unknown_in_the_next_prompt(tmp_path):
    data = prepared(tmp_path, "the bar@@ ge\n" * 30)
    _, (_, _, words) = continued(data, fairseq_train(data, tmp_path / "run"), ["bar@@ ge", "barge"], "--remove-bpe")
    assert words[0] == "<unk>"


@pytest.mark.parametrize(
    ("prompt", "flags", "message"),
    [
        ("w1 </s> w2", "", "cut the prompt"),
        ("w1 <pad> w2", "", "cut the prompt"),
        ("w1 " * 20, "", "longer than this model's 16"),
        ("w1 w2 w3", "--max-tokens 2", "longer than a whole batch"),
        ("w1", "--bpe sentencepiece --sentencepiece-model absent", "--bpe could not start .*absent"),
    ],
)
def test_interactive_refuses(corpus, trained, prompt, flags, message):
    with pytest.raises(UserError, match=message):
        continued(corpus, trained(UPSTREAM), [prompt], flags)


def test_a_checkpoint_suffix_does_not_hide_another_dictionary(corpus, trained, tmp_path):
    shutil.copyfile(trained(), tmp_path / "model-a.pt")
    lines = (corpus / "dict.txt").read_text().splitlines(keepends=True)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dict.txt").write_text("".join([lines[1], lines[0], *lines[2:]]))
    with pytest.raises(UserError, match="differs"):
        continued(tmp_path / "data", tmp_path / "model.pt", ["w1"], "--checkpoint-suffix=-a")
