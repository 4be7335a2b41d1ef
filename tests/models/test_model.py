import pytest
import torch
import torch.nn.functional as F
from fairseq import options, tasks
from fairseq.criterions.cross_entropy import CrossEntropyCriterion
from fairseq.tasks.language_modeling import LanguageModelingTask
from helpers import (
    ADAPTIVE,
    METHODS,
    dictionary,
    fairseq_train,
    parsed,
    random_tokens,
    small_model,
    upstream_twin,
    weights,
)
from torch.testing import assert_close

from alibi_plugin import UserError
from alibi_plugin.kernels import output_layer
from alibi_plugin.kernels.native import launch
from alibi_plugin.models.decoder import AlibiDecoder
from alibi_plugin.models.flags import AlibiFlags
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.network import DecodingState, NetworkConfig
from alibi_plugin.network.config import Role, settings_with
from alibi_plugin.training.task import AlibiTask, TaskConfig

PAD = 1
TIED_ADAPTIVE = {
    "adaptive_input": True,
    "adaptive_input_cutoff": "16,40",
    "adaptive_softmax_cutoff": "16,40",
    "tie_adaptive_weights": True,
    "tie_adaptive_proj": True,
}
OUTPUT_LAYERS = {
    "plain": {},
    "tied": {"share_decoder_input_output_embed": True},
    "adaptive": {"adaptive_softmax_cutoff": "16,40"},
    "tied adaptive": TIED_ADAPTIVE,
}
UPSTREAM_OPTIONS = OUTPUT_LAYERS | {
    "post-norm": {"post_norm": True},
    "projections": {"decoder_input_dim": 16, "decoder_output_dim": 24},
    "norms": {"layernorm_embedding": True, "no_decoder_final_norm": True, "no_scale_embedding": True},
    "gelu": {"activation_fn": "gelu"},
    "quant noise": {"quant_noise_pq": 0.1},
    "odd width": {"decoder_embed_dim": 33, "decoder_attention_heads": 3},
    "learned": {"position": "learned"},
    "none": {"position": "none"},
}


def log_probs(model, tokens, **kwargs):
    return model.get_normalized_probs(model(tokens, **kwargs), log_probs=True)


def built(*flags, words=60):
    cfg = parsed(options.get_training_parser, ["data", "--task", "language_modeling", *" ".join(flags).split()])
    with torch.device("meta"):
        return tasks.get_task("language_modeling")(cfg.task, dictionary(words)).build_model(cfg.model)


@pytest.mark.parametrize("flags", UPSTREAM_OPTIONS.values(), ids=UPSTREAM_OPTIONS)
def test_baselines_give_upstream_logits_and_weights_move_both_ways(flags):
    model = small_model(**{"position": "sinusoidal"} | flags)
    upstream, tokens = upstream_twin(model), random_tokens(3, 150)
    tokens[0, :9] = tokens[1, 100:] = PAD
    real = tokens != PAD
    # Upstream fairseq gives NaN for a row that starts with padding, so it gets that row without.
    assert_close(log_probs(model, tokens)[1:][real[1:]], log_probs(upstream, tokens[1:])[real[1:]], atol=2e-4, rtol=0)
    assert_close(log_probs(model, tokens)[:1, 9:], log_probs(upstream, tokens[:1, 9:]), atol=2e-4, rtol=0)
    model.load_state_dict(upstream.state_dict(), strict=True)


def test_alibi_is_the_upstream_model_with_the_papers_matrix_as_its_mask():
    model, tokens = small_model(), random_tokens(1, 600)
    upstream = upstream_twin(small_model(position="none"))
    distance = torch.arange(600)[:, None] - torch.arange(600)
    bias = -torch.tensor([1 / 4, 1 / 16, 1 / 64, 1 / 256])[:, None, None] * distance
    upstream.decoder.buffered_future_mask = lambda _: bias.masked_fill(distance < 0, -torch.inf)
    assert_close(model(tokens)[0], upstream(tokens)[0], atol=2e-4, rtol=0)


@pytest.mark.parametrize("position", METHODS)
@pytest.mark.parametrize("window", [None, 7])
def test_fused_attention_gives_the_reference_loss_and_gradients(position, window):
    tokens, outcomes = random_tokens(2, 301), []
    for backend in ("auto", "reference"):
        model = small_model(position=position, attention_window=window, attention_backend=backend).train()
        loss = model(tokens[:, :-1], target=tokens[:, 1:]) / 600
        outcomes.append((loss, torch.autograd.grad(loss, list(model.parameters()))))
    assert_close(*outcomes, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("position", METHODS)
def test_a_window_hides_exactly_the_older_tokens(position):
    model, tokens = small_model(position=position, attention_window=5, decoder_layers=1), random_tokens(1, 20)
    changed = tokens.clone()
    changed[0, 8] += 1
    moved = (model(tokens)[0] - model(changed)[0]).abs().amax(-1)[0] > 1e-6
    assert moved.nonzero().flatten().tolist() == [8, 9, 10, 11, 12]


@pytest.mark.parametrize("position", METHODS)
@pytest.mark.parametrize("window", [None, 7])
@torch.no_grad()
def test_cached_logits_equal_a_full_pass_through_beam_reorders(position, window):
    model = small_model(position=position, attention_window=window)
    tokens, state, draw = random_tokens(4, 1), {}, torch.Generator().manual_seed(0)
    for step in range(70):
        cached = model(tokens, incremental_state=state)[0]
        if step % 9 == 0 or step == 69:
            assert_close(cached[:, -1], model(tokens)[0][:, -1], atol=2e-4, rtol=0)
        rows = 3 if step > 50 else 4
        order = torch.randint(len(tokens), (rows,), generator=draw) if step % 3 else torch.arange(rows)
        model.decoder.reorder_incremental_state_scripting(state, order)
        tokens = torch.cat([tokens[order], random_tokens(rows, 1, seed=step)], dim=1)


@torch.no_grad()
def test_a_step_copies_no_cache_and_reads_only_within_reach(monkeypatch):
    decoder = small_model(alibi_slopes="1,0.5,0.25,0.125").decoder
    tokens, state = random_tokens(1, 4100), DecodingState(2, 1)
    decoder.predict(tokens[:, :4000], state)
    decoder.predict(tokens[:, 4000:4001], state)
    buffer, keys_read, forward = state.kv_caches[0]._keys._buffer, [], launch.forward

    def counting(inputs, results):
        forward(inputs, results)
        assert inputs.key_norm is not None  # or the kernel would measure every key
        keys_read.append(inputs.k.size(2) - results.firsts.min())

    with monkeypatch.context() as patch:
        patch.setattr(launch, "forward", counting)
        for token in tokens[0, 4001:]:
            state.reorder(torch.tensor([0]))
            last = decoder.predict(token.view(1, 1), state).features
    assert state.kv_caches[0]._keys._buffer is buffer
    assert 0 < max(keys_read) < 400
    assert_close(last, decoder.predict(tokens).features[:, -1:], atol=1e-4, rtol=0)


@pytest.mark.parametrize("flags", OUTPUT_LAYERS.values(), ids=OUTPUT_LAYERS)
@pytest.mark.parametrize("by_torch", [False, True])
def test_the_fused_loss_and_gradients_equal_cross_entropy(flags, by_torch, monkeypatch):
    if by_torch:
        monkeypatch.setattr(output_layer.native, "takes", lambda *_: False)
    small = {"_TILE_ROWS": 32, "_LEAST_ROWS": 32, "_LOGITS_IN_CACHE": 32 * 7, "_LOGITS_AT_ONCE": {"cpu": 1}}
    for name, value in small.items():  # so that tiles are ragged in both directions
        monkeypatch.setattr(output_layer, name, value)
    model, tokens = small_model(**flags).train(), random_tokens(3, 41)
    inputs, target = tokens[:, :-1], tokens[:, 1:].clone()
    target[0, 30:], target[1, 0] = PAD, 17  # 17 has the padding's index inside its cluster
    each = F.nll_loss(log_probs(model, inputs).mT, target, ignore_index=PAD, reduction="none")
    losses = [model(inputs, target=target), each.sum()]
    if adaptive := model.decoder.adaptive_softmax:
        real = target != PAD
        parts = zip(*adaptive(model(inputs)[0][real], target[real]), strict=True)
        assert_close(losses[0], sum(F.cross_entropy(logits, words, reduction="sum") for logits, words in parts))
    assert_close(*losses)
    assert_close(*(torch.autograd.grad(loss / 7, list(model.parameters())) for loss in losses), atol=1e-4, rtol=1e-4)
    assert_close(-model.target_log_probs(inputs, target), each)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [{}, {"adaptive_softmax_cutoff": "20000,60000"}], ids=["plain", "adaptive"])
def test_wikitext_103s_vocabulary_is_scored_without_holding_its_logits(flags):
    model = small_model(words=267_744, decoder_embed_dim=16, decoder_layers=1, **flags)
    with torch.profiler.profile(profile_memory=True) as profile:
        nll = model.target_log_probs(random_tokens(6, 100), random_tokens(6, 100, words=267_744))
    assert nll.isfinite().all()
    assert max(event.self_cpu_memory_usage for event in profile.events()) < 600 * 267_744 * 4 / 100


@pytest.mark.parametrize(
    ("arch", "words", "millions"),
    [("_wiki103", 267_744, 247), ("_bookcorpus", 29_000, 231), ("_1_3b", 30_528, 1321), ("", 10_000, 29)],
)
def test_parameter_counts(arch, words, millions):
    model = built(f"--arch transformer_lm_alibi{arch}", words=words)
    assert round(sum(weight.numel() for weight in model.parameters()) / 1e6) == millions


@pytest.mark.slow
def test_wiki103_has_the_upstream_architectures_settings_and_shapes():
    ours, upstream = (built(f"--arch transformer_lm_{arch}", words=61_000) for arch in ("alibi_wiki103", "wiki103"))
    assert {n: p.shape for n, p in ours.named_parameters()} == {n: p.shape for n, p in upstream.named_parameters()}
    flags = ours.decoder.config.canonical()
    shared = (flags.keys() & upstream.decoder.args.keys()) - {"max_target_positions"}
    assert {name: flags[name] for name in shared} == {name: upstream.decoder.args[name] for name in shared}
    assert {"dropout", "adaptive_softmax_cutoff", "no_decoder_final_norm"} < shared


def test_the_networks_defaults_are_those_of_the_flags():
    task = {"tokens_per_sample", "max_target_positions", "add_bos_token", *settings_with(Role.DICTIONARY)}
    defaults = {name: value for name, value in vars(NetworkConfig(60)).items() if name not in task}
    assert defaults == {name: getattr(AlibiFlags(), name) for name in defaults}


def test_alibi_has_the_sinusoidal_models_state_at_any_length():
    variants = ("--tokens-per-sample 16", "--tokens-per-sample 4096", "--position sinusoidal")
    shapes = [
        {n: p.shape for n, p in built("--arch transformer_lm_alibi_tiny", each).state_dict().items()}
        for each in variants
    ]
    assert shapes[0] == shapes[1] == shapes[2]


def test_the_base_architecture_is_pre_norm_and_its_widths_follow_the_embedding():
    decoder = built("--arch transformer_lm_alibi --decoder-embed-dim 64").decoder
    assert not decoder.config.post_norm
    assert decoder.project_in_dim is decoder.project_out_dim is None


def test_repeating_an_architectures_default_switch_keeps_it_on():
    config = built(
        "--arch transformer_lm_alibi_wiki103 --adaptive-input --decoder-normalize-before", words=61_000
    ).decoder.config
    assert config.adaptive_input
    assert not config.post_norm


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--position alibbi", "unknown position method 'alibbi'"),
        ("--attention-backend flash", "unknown --attention-backend"),
        ("--attention-window -1", "--attention-window must be"),
        ("--decoder-learned-pos", "contradicts --position alibi"),
        ("--position sinusoidal --no-token-positional-embeddings", "contradicts --position sinusoidal"),
        ("--position rotary --alibi-trainable-slopes", "need --position alibi"),
        ("--position rotary --decoder-embed-dim 24", "even head size"),
        ("--alibi-slopes 0.5,0.25", "2 values for 8 heads"),
        ("--alibi-slopes steep", "wants numbers"),
        ("--kv-heads 3", "must be a multiple of --kv-heads 3"),
        ("--norm batch", "unknown --norm 'batch'; choose from layer, rms"),
        ("--position-options base=5", "no option 'base'; it has none"),
        ("--position rotary --position-options bass=5", "no option 'bass'; choose from base"),
        ("--position rotary --position-options base", "are key=value"),
        ("--position rotary --position-options base=nan", "base must be a finite number"),
        ("--position t5 --position-options buckets=2.5", "buckets must be a whole number"),
        ("--post-norm --decoder-normalize-before", "contradicts"),
        ("--decoder-embed-dim 100", "must be a multiple"),
        ("--adaptive-softmax-cutoff 20,9000", "dictionary's 60 words"),
        ("--adaptive-softmax-cutoff print(1)", "must be whole numbers"),
        ("--adaptive-input", "needs --adaptive-input-cutoff"),
        ("--tie-adaptive-weights", "needs --adaptive-input"),
        ("--share-decoder-input-output-embed --adaptive-softmax-cutoff 20", "can't tie an adaptive"),
        ("--character-embeddings", "--character-embeddings is not supported"),
        ("--scale-fc", "--scale-fc is not supported"),
        ("--base-layers 1", "--base-layers is not supported"),
    ],
)
def test_unsupported_and_conflicting_flags_are_refused_by_name(flags, message):
    with pytest.raises(UserError, match=message):
        built("--arch transformer_lm_alibi_tiny", flags)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        f"{ADAPTIVE} --adaptive-softmax-dropout 0.1 --criterion adaptive_loss --ddp-backend legacy_ddp",
        "--decoder-layerdrop 0.5 --activation-dropout 0.1 --attention-dropout 0.1 --quant-noise-pq 0.1",
        "--sample-break-mode eos --add-bos-token --criterion fused_cross_entropy --sentence-avg",
        "--alibi-trainable-slopes --num-workers 2",
        "--kv-heads 2 --qk-norm --key-shift --norm rms --gated-ffn --activation-fn silu --offload-activations",
    ],
)
def test_upstream_options_train(corpus, tmp_path, flags):
    early = weights(fairseq_train(corpus, tmp_path, flags, "--max-update 1"))
    late = weights(fairseq_train(corpus, tmp_path, flags, "--max-update 8"))
    assert all(value.isfinite().all() for value in late.values())
    assert [name for name in late if torch.equal(late[name], early[name]) and "version" not in name] == []


@pytest.mark.slow
@pytest.mark.parametrize(("position", "length"), [("alibi", 16), ("alibi", 500), ("alibi", 900), ("t5", 300)])
def test_activation_checkpointing_changes_nothing(corpus, tmp_path, position, length):
    flags = f"--position {position} --attention-dropout 0.1 --optimizer sgd --lr 0.1 --max-update 2"
    flags += f" --tokens-per-sample {length} --max-tokens 1000"
    plain = weights(fairseq_train(corpus, tmp_path / "plain", flags))
    assert_close(weights(fairseq_train(corpus, tmp_path / "checkpointed", flags, "--checkpoint-activations")), plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    "flags",
    [
        "",
        "--criterion fused_cross_entropy",
        f"{ADAPTIVE} --criterion cross_entropy",
        f"{ADAPTIVE} --pointer --criterion adaptive_loss --ddp-backend legacy_ddp",
    ],
    ids=["default", "fused", "adaptive", "adaptive_loss"],
)
def test_each_criterion_gives_fairseqs_weights_without_the_logits(corpus, tmp_path, monkeypatch, flags):
    """With no smoothing, fairseq's label_smoothed_cross_entropy is the same loss, from all the log-probabilities."""
    flags += " --optimizer sgd --lr 0.1 --dropout 0 --sample-break-mode eos"
    expected = fairseq_train(corpus, tmp_path / "plain", flags, "--criterion label_smoothed_cross_entropy")
    monkeypatch.setattr(AlibiDecoder, "_predict", None)
    assert_close(weights(fairseq_train(corpus, tmp_path / "fused", flags)), weights(expected), atol=1e-5, rtol=0)


def test_a_users_subclass_of_the_model_keeps_fairseqs_criterion(corpus, monkeypatch):
    task = AlibiTask.setup_task(TaskConfig(data=str(corpus)))
    criterion = CrossEntropyCriterion(task, sentence_avg=False)
    for kind, is_kept in ((AlibiLanguageModel, False), (type("Own", (AlibiLanguageModel,), {}), True)):
        monkeypatch.setattr(LanguageModelingTask, "build_model", lambda *_, kind=kind: kind(small_model().decoder))
        task.build_model(None)
        assert (task.computing(criterion) is criterion) == is_kept
