"""fairseq's faults in one process, each with the right behaviour. test_distributed.py has those of several."""

import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from fairscale.nn import enable_wrap
from fairseq import options
from fairseq.data import TokenBlockDataset
from fairseq.data.indexed_dataset import MMapIndexedDataset
from fairseq.sequence_scorer import SequenceScorer
from fairseq_cli import generate
from helpers import (
    ADAPTIVE,
    UPSTREAM_WIDTHS,
    alibi_lm,
    altered,
    assert_same_weights,
    chain_text,
    evaluate,
    fairseq_eval_lm,
    fairseq_train,
    parsed,
    refusal,
    small_model,
    upstream_preprocess,
    upstream_twin,
    weights,
    words_of,
)
from oracles import naive_losses, perplexity

import alibi_plugin
from alibi_plugin import UserError
from alibi_plugin.data.corpus import read_split
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.training import checks


@pytest.fixture
def own_corpus(corpus, tmp_path):
    return shutil.copytree(corpus, tmp_path / "data")


@pytest.fixture
def scored_batches(monkeypatch):
    """The inputs' shape and the count of scored tokens, for each batch of fairseq-eval-lm."""
    batches, score = [], SequenceScorer.generate

    def record(self, models, sample):
        hypotheses = score(self, models, sample)
        batches.append((sample["target"].shape, sum(len(each["positional_scores"]) for (each,) in hypotheses)))
        return hypotheses

    monkeypatch.setattr(SequenceScorer, "generate", record)
    return batches


@pytest.mark.parametrize(
    ("flags", "length"),
    [
        ("", 16),
        ("--sample-break-mode eos", None),
        ("--tokens-per-sample 50000", 50_000),
        ("--tokens-per-sample 32 --max-tokens 10", 32),
    ],
)
def test_eval_lm_scores_every_token_at_any_length(corpus, trained, scored_batches, flags, length):
    checkpoint, ids = trained("--position sinusoidal --max-target-positions 16"), read_split(corpus, "valid").ids
    model = alibi_plugin.load(checkpoint).model
    texts = [ids] if length else np.split(ids, np.flatnonzero(ids == 2)[:-1] + 1)
    naive = torch.cat([naive_losses(model, text, length or 99, length or 99) for text in texts])
    assert fairseq_eval_lm(corpus, checkpoint, flags) == pytest.approx(perplexity(naive), rel=1e-5)
    assert sum(count for _, count in scored_batches) == len(ids)


def test_the_context_is_right_with_several_workers_and_counts_towards_the_batch(
    corpus, trained, tmp_path, scored_batches
):
    upstream = fairseq_eval_lm(
        corpus, trained(), "--tokens-per-sample 16 --context-window 14 --num-workers 2 --max-tokens 64"
    )
    assert upstream == pytest.approx(
        evaluate(tmp_path, corpus, "--path", trained(), "--stride 2")[0]["perplexity"], rel=1e-5
    )
    assert max(math.prod(shape) for shape, _ in scored_batches) <= 64


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tokens-per-sample 16 --context-window 16", "above any --context-window"),
        ("--tokens-per-sample 16 --context-window 17", "above any --context-window"),
        ("--context-window -1", "can't be negative"),
        ("--tokens-per-sample 999999999", "must be between 1 and"),
        ("--add-bos-token", "was trained without --add-bos-token"),
        ("--num-shards 2", "one shard's perplexity"),
        ("--tokens-per-sample 8 --shorten-method truncate", "of the split's .* tokens would be scored"),
        ("--gen-subset dev", "has no split 'dev'"),
        ("--path absent.pt", "absent.pt; check --path"),
    ],
)
def test_eval_lm_refuses(corpus, trained, flags, message):
    with pytest.raises(UserError, match=message):
        fairseq_eval_lm(corpus, trained(), flags)


def test_eval_lms_default_window_is_long_only_for_alibi(corpus, trained):
    assert fairseq_eval_lm(corpus, trained()) == fairseq_eval_lm(corpus, trained(), "--tokens-per-sample 1024")
    upstream = trained(UPSTREAM_WIDTHS, arch="transformer_lm")
    assert fairseq_eval_lm(corpus, upstream) == fairseq_eval_lm(corpus, upstream, "--tokens-per-sample 16")


@pytest.mark.parametrize("flags", ["--tokens-per-sample 17", "--tokens-per-sample 16 --sample-break-mode eos"])
def test_a_model_with_a_length_limit_never_scores_part_of_a_split(corpus, trained, flags):
    for checkpoint in (trained("--position learned"), trained(UPSTREAM_WIDTHS, arch="transformer_lm")):
        with pytest.raises(UserError, match="this model takes 16 tokens"):
            fairseq_eval_lm(corpus, checkpoint, flags)


@pytest.mark.parametrize(
    "change", [lambda lines: [lines[1], lines[0], *lines[2:]], lambda lines: lines[:-8]], ids=["order", "size"]
)
def test_another_dictionary_is_refused_everywhere(own_corpus, corpus, trained, tmp_path, capsys, change):
    path, message = own_corpus / "dict.txt", r"the dictionary .*data/dict.txt differs"
    path.write_text("".join(change(path.read_text().splitlines(keepends=True))))
    assert "data/dict.txt differs" in refusal(capsys, "eval", own_corpus, "--path", trained())
    with pytest.raises(UserError, match=message):
        fairseq_eval_lm(own_corpus, trained())
    with pytest.raises(UserError, match=message):
        fairseq_train(own_corpus, tmp_path / "run", "--restore-file", trained())
    with pytest.raises(UserError, match=message):
        fairseq_train(Path(f"{corpus}:{own_corpus}"), tmp_path / "run")


def test_a_dictionary_of_another_size_is_named_for_a_checkpoint_without_a_record(own_corpus, trained, tmp_path):
    bare = altered(trained(), tmp_path / "bare.pt", lambda state: state.pop("task_state"))
    with (own_corpus / "dict.txt").open("a") as file:
        file.write("extra 1\n")
    with pytest.raises(UserError, match=r"dict.txt has 81 words, and .* was trained with 80"):
        fairseq_eval_lm(own_corpus, bare)


@pytest.mark.parametrize(
    ("name", "size"), [("valid.bin", 100), ("valid.bin", 0), ("valid.bin", 99_999), ("valid.idx", 40)]
)
def test_data_that_does_not_match_its_index_is_refused(own_corpus, trained, capsys, name, size):
    with (own_corpus / name).open("r+b") as file:
        file.truncate(size)
    assert "valid.bin does not match its index" in refusal(capsys, "eval", own_corpus, "--path", trained())
    with pytest.raises(UserError, match="does not match its index"):
        fairseq_eval_lm(own_corpus, trained())


@pytest.mark.parametrize(("text", "message"), [("w1 <pad> w2\n", "has the word <pad>"), ("", "has no tokens")])
def test_what_fairseq_preprocess_lets_through_is_refused(corpus, trained, tmp_path, capsys, text, message):
    (tmp_path / "text").write_text(text)
    upstream_preprocess(
        "--validpref", tmp_path / "text", "--srcdict", corpus / "dict.txt", "--destdir", tmp_path / "data"
    )
    assert message in refusal(capsys, "eval", tmp_path / "data", "--path", trained())
    with pytest.raises(UserError, match=message):
        fairseq_eval_lm(tmp_path / "data", trained())


def test_translation_pairs_and_duplicate_words_are_named(own_corpus, tmp_path):
    with (own_corpus / "dict.txt").open("a") as file:
        file.write("w1 1\n")
    with pytest.raises(UserError, match=r"dict.txt is not a valid dictionary \(Duplicate word.*'w1'"):
        fairseq_train(own_corpus, tmp_path / "run")
    (own_corpus / "dict.txt").rename(own_corpus / "dict.en.txt")
    with pytest.raises(UserError, match="binarized as translation pairs"):
        fairseq_train(own_corpus, tmp_path / "run")


@pytest.mark.filterwarnings("ignore:overflow encountered")
@pytest.mark.parametrize("mode", ["none", "complete", "eos"])
@pytest.mark.parametrize("size", [2, 7, 64])
def test_blocks_equal_fairseqs_own(corpus, mode, size):
    lines = MMapIndexedDataset(str(corpus / "valid"))
    blocks = TokenBlockDataset(lines, lines.sizes, size, pad=1, eos=2, break_mode=mode, include_targets=True)
    for index in range(len(blocks)):
        source, target, _ = TokenBlockDataset.__getitem__.__wrapped__(blocks, index)
        assert [part.tolist() for part in blocks[index][:2]] == [source.tolist(), target.tolist()]


def test_a_block_of_one_enormous_line_does_not_copy_the_line(tmp_path, monkeypatch):
    (tmp_path / "text").write_text(chain_text(1000).replace("\n", " ") * 40)
    (tmp_path / "held").write_text("w1\n")
    alibi_lm(
        "prepare", tmp_path / "text", "--valid", tmp_path / "held", "--tokenizer none --destdir", tmp_path / "data"
    )
    lines = MMapIndexedDataset(str(tmp_path / "data/train"))
    blocks = TokenBlockDataset(lines, lines.sizes, 64, pad=1, eos=2, include_targets=True)
    monkeypatch.delattr(MMapIndexedDataset, "__getitem__")
    assert len(lines) == 1
    assert np.array_equal(blocks[9000][1], read_split(tmp_path / "data", "train").ids[9000 * 64 : 9001 * 64])


@pytest.mark.parametrize(
    "flags", ["", "--bf16", "--fp16 --fp16-scale-window 2 --fp16-init-scale 65536"], ids=["fp32", "bf16", "fp16"]
)
def test_resuming_is_bit_identical_and_a_finished_run_is_left_alone(corpus, tmp_path, flags):
    flags += " --criterion fused_cross_entropy --attention-dropout 0.1 --max-update"
    whole = fairseq_train(corpus, tmp_path / "whole", flags, 9)
    fairseq_train(corpus, tmp_path / "parts", flags, 5)
    resumed = fairseq_train(corpus, tmp_path / "parts", flags, 9)
    assert_same_weights(whole, resumed)
    written = resumed.stat().st_mtime_ns
    assert fairseq_train(corpus, tmp_path / "parts", flags, 9).stat().st_mtime_ns == written


def test_a_mistyped_restore_file_stops_the_run(corpus, tmp_path):
    with pytest.raises(UserError, match=r"--restore-file typo.pt does not exist"):
        fairseq_train(corpus, tmp_path, "--restore-file typo.pt")


def test_a_changed_method_is_refused_on_resuming_and_announced_on_a_warm_start(corpus, trained, tmp_path, caplog):
    with pytest.raises(UserError, match="--position alibi → rotary"):
        fairseq_train(corpus, tmp_path, "--position rotary --restore-file", trained())
    warm = weights(
        fairseq_train(
            corpus,
            tmp_path,
            "--position t5 --lr 1e-9 --max-update 1 --finetune-from-model",
            trained("--position learned"),
        )
    )
    assert "--position learned → t5" in caplog.text
    assert warm["decoder.embed_positions.weight"].shape == (32, 4)
    torch.testing.assert_close(
        warm["decoder.layers.0.fc1.weight"], weights(trained("--position learned"))["decoder.layers.0.fc1.weight"]
    )


def test_a_warm_start_with_another_window_keeps_the_position_weights(corpus, trained, tmp_path):
    start, name = trained("--position learned"), "decoder.embed_positions.weight"
    flags = "--position learned --attention-window 4 --lr 1e-9 --max-update 1 --finetune-from-model"
    torch.testing.assert_close(weights(fairseq_train(corpus, tmp_path, flags, start))[name], weights(start)[name])


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("name", ["checkpoint_best.pt", "checkpoint_last.pt"], ids=["first name", "copy"])
def test_a_full_disk_leaves_every_checkpoint_whole(corpus, tmp_path, name):
    before = fairseq_train(corpus, tmp_path, "--max-update 1").read_bytes()
    (tmp_path / f"{name}.alibi.tmp").symlink_to("/dev/full")
    with pytest.raises(UserError, match=f"could not write .*{name} .*No space left"):
        fairseq_train(corpus, tmp_path, "--max-update 30")
    assert (tmp_path / "checkpoint_last.pt").read_bytes() == before
    assert weights(tmp_path / "checkpoint_best.pt")
    assert not list(tmp_path.glob("*.tmp"))


@pytest.mark.parametrize("flags", ["--amp", "--amp --checkpoint-activations", "--bf16"])
def test_mixed_precision_really_runs_on_a_cpu(corpus, tmp_path, monkeypatch, flags):
    dtypes, features = set(), torch.nn.Linear.forward
    monkeypatch.setattr(
        torch.nn.Linear,
        "forward",
        lambda self, x: [out := features(self, x), self.out_features == 48 and dtypes.add(out.dtype)][0],
    )
    checkpoint = fairseq_train(corpus, tmp_path, ADAPTIVE, flags, "--disable-validation")
    assert dtypes == {torch.bfloat16}
    dtypes.clear()
    half = fairseq_eval_lm(corpus, checkpoint, "--bf16")
    assert dtypes == {torch.bfloat16}
    assert half == pytest.approx(fairseq_eval_lm(corpus, checkpoint), rel=0.01)


def test_an_average_of_weights_keeps_every_layer(corpus, tmp_path):
    state = torch.load(fairseq_train(corpus, tmp_path, ADAPTIVE, "--store-ema --ema-decay 0.5"))
    assert state["extra_state"]["ema"].keys() == state["model"].keys()


def test_tensorboard_gets_events(corpus, tmp_path):
    fairseq_train(corpus, tmp_path, "--tensorboard-logdir", tmp_path / "board")
    assert list(tmp_path.glob("board/train_inner/events.*"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tensorboard-logdir board", "pip install tensorboard"),
        ("--zero-sharding os", "pip install fairscale"),
        ("--ddp-backend fully_sharded", "needs GPUs"),
        ("--criterion adaptive_loss --ddp-backend legacy_ddp", "needs --adaptive-softmax-cutoff"),
        ("--arch transformer_lm --adaptive-softmax-cutoff 20", "adaptive softmax; use --criterion adaptive_loss"),
        ("--arch transformer_lm --criterion fused_cross_entropy", "needs an --arch transformer_lm_alibi"),
        ("--optimizer sgd --lr 1e30", "training diverged at update 2"),
        ("--optimizer sgd --lr 1e38 --max-update 1", "validation loss is not finite"),
    ],
)
def test_training_refuses(corpus, tmp_path, monkeypatch, flags, message):
    monkeypatch.setattr(checks, "find_spec", lambda _: None)
    with pytest.raises(UserError, match=message):
        fairseq_train(corpus, tmp_path, flags)
    assert not (tmp_path / "checkpoint_last.pt").exists()


def test_training_out_of_memory_names_the_setting_instead_of_skipping_batches(corpus, tmp_path, monkeypatch):
    def too_large(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(AlibiDecoder, "predict", too_large)
    with pytest.raises(UserError, match="out of memory; lower --max-tokens"):
        fairseq_train(corpus, tmp_path, "--max-epoch 1")


def test_fairseq_generate_points_to_interactive(corpus, trained):
    words = words_of(
        corpus, "--user-dir alibi_plugin --task language_modeling --num-workers 0 --beam 2 --path", trained()
    )
    with pytest.raises(UserError, match="use fairseq-interactive"):
        generate.main(parsed(options.get_generation_parser, words))


@pytest.mark.parametrize("flags", [{"min_params_to_wrap": 0}, {"checkpoint_activations": True}, {}])
def test_fully_sharded_would_wrap_the_same_layers_as_in_upstream_fairseq(flags):
    wrapped = []
    with enable_wrap(wrapper_cls=lambda module: wrapped.append(module) or module):
        model = small_model(position="sinusoidal", **flags)
        layers = [*model.decoder.layers, *upstream_twin(model, **flags).decoder.layers]
    assert wrapped == (layers if flags else [])
