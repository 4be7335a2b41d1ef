"""An export in the hands of transformers, accelerate, TRL and PEFT. The oracle is the checkpoint, a text at a time."""

import copy
import inspect
import sys

import accelerate
import datasets
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers
import trl
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from random_models import our_checkpoint
from transformers import AutoModel, AutoModelForCausalLM, AutoTokenizer, Trainer, TrainingArguments

from alibi_plugin.checkpoints.checkpoint import Checkpoint
from alibi_plugin.interop.export import export
from alibi_plugin.options import BOS, EOS, PAD

BANDS = {"adaptive_input": True, "adaptive_input_cutoff": "50,100", "adaptive_softmax_cutoff": "50,100"}
MODELS = {
    "tied": {"share_decoder_input_output_embed": True},
    "learned": {"position": "learned", "max_target_positions": 64, "decoder_output_dim": 32},
    "rotary": {"position": "rotary", "kv_heads": 2, "key_shift": True, "scalable_softmax": True},
    "normed": {"qk_norm": True, "alibi_slopes": "64,48,32,16"},
    "t5": {"position": "t5", "dropout": 0.2},
    "pointer": {"position": "fox", "pointer": True, "document_mask": True},
    "adaptive": BANDS | {"tie_adaptive_weights": True, "tie_adaptive_proj": True},
}
ROWS = [[EOS, 9, 70, 8, EOS, EOS, 9, 70, 150], [EOS, 30, 9, 31], [EOS, 200, 9, 70, 5, 6]]
IDS = torch.tensor(ROWS[:1])
QUIET = {"use_cpu": True, "report_to": [], "disable_tqdm": True, "save_strategy": "no", "bf16": False}


class Exports:
    def __init__(self, root):
        self.root = root

    def folder(self, name, format="transformers"):
        if not (folder := self.root / f"{name}_{format}").exists():
            export(Checkpoint.open(self.checkpoint(name)), format, folder)
        return folder

    def checkpoint(self, name):
        path = self.root / f"{name}.pt"
        return path if path.exists() else our_checkpoint(path, **{"dropout": 0.0} | MODELS[name])

    def model(self, name, **options):
        return load(self.folder(name), **options)

    def tokenizer(self, name):
        return AutoTokenizer.from_pretrained(self.folder(name), trust_remote_code=True)

    @torch.no_grad()
    def log_probs(self, name, rows=ROWS):
        network = Checkpoint.open(self.checkpoint(name)).network()
        return [network(torch.tensor([row]))[0] for row in rows]

    def loss(self, name, rows=ROWS):
        targets = torch.tensor([token for row in rows for token in row[1:]])
        return float(F.nll_loss(torch.cat([each[:-1] for each in self.log_probs(name, rows)]), targets))


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    root = tmp_path_factory.mktemp("exports")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(root / "modules"))
        patch.delitem(sys.modules, "transformers_modules", raising=False)  # it may be another test's
        patch.syspath_prepend(root / "modules")
        yield Exports(root)


def load(folder, **options):
    return AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True, **options)


def close(found, wanted):
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=0)


def padded(side, token=PAD):
    rows = [torch.tensor(row) for row in ROWS]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1, padding_side=side)
    return ids.masked_fill(ids < 0, token), ids >= 0


def dataset(rows=ROWS):
    return datasets.Dataset.from_dict({"input_ids": rows})


def test_it_takes_llamas_arguments_and_gives_its_outputs(exports):
    model = exports.model("tied", attn_implementation="eager")
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    config = transformers.LlamaConfig(**{name: getattr(model.config, name) for name in sizes})
    llama = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()

    def shapes(value):
        return [*map(shapes, value)] if isinstance(value, tuple) else getattr(value, "shape", "a cache")

    for ours, theirs, more in ((model, llama, {"labels": IDS}), (model.base_model, llama.base_model, {})):
        names = [*inspect.signature(theirs.forward).parameters][:-1]
        assert [*inspect.signature(ours.forward).parameters][: len(names)] == names
        for options in ({}, {"use_cache": False}, {"output_attentions": True, "output_hidden_states": True} | more):
            assert [*ours(IDS, **options)] == [*theirs(IDS, **options)]
            assert shapes(ours(IDS, return_dict=False, **options)) == shapes(theirs(IDS, return_dict=False, **options))
    assert model.get_decoder() is model.base_model is model.model
    assert model.get_output_embeddings().weight is model.get_input_embeddings().weight
    features = AutoModel.from_pretrained(exports.folder("tied"), trust_remote_code=True)(IDS).last_hidden_state
    close(model.lm_head(features).log_softmax(-1)[0], exports.log_probs("tied")[0])
    close(model(IDS, output_hidden_states=True).hidden_states[-1], features)
    assert len(exports.model("tied", num_hidden_layers=1).decoder.layers) == 1


def test_attentions_follow_the_papers_formula(exports):
    model = exports.model("tied")
    output, layer = model(IDS, output_attentions=True, output_hidden_states=True), model.decoder.layers[1]
    x = layer.self_attn_layer_norm(output.hidden_states[1])[0]
    q, k = (each(x).view(9, 4, 12).transpose(0, 1) for each in (layer.self_attn.q_proj, layer.self_attn.k_proj))
    distance, slopes = torch.arange(9)[:, None] - torch.arange(9), 4.0 ** -torch.arange(1, 5)
    scores = q @ k.mT / 12**0.5 - slopes[:, None, None] * distance
    close(output.attentions[1][0], scores.masked_fill(distance < 0, -torch.inf).softmax(-1))


@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_padded_and_packed_examples_score_as_they_do_alone(name, exports):
    model, wanted, loss = exports.model(name), torch.cat(exports.log_probs(name)), exports.loss(name)
    for side in ("left", "right"):
        ids, mask = padded(side, token=7)
        square = mask[:, None, None] & torch.ones(9, 9, dtype=torch.bool).tril()
        additive = torch.where(square, 0, torch.finfo().min)
        for given in (mask.long(), square, additive):
            output = model(ids, given, (mask.cumsum(1) - 1).clamp(min=0), labels=ids)
            close(output.logits[mask], wanted)
            assert float(output.loss) == pytest.approx(loss, abs=1e-4)
    ids, positions = torch.cat([*map(torch.tensor, ROWS)])[None], torch.cat([torch.arange(len(row)) for row in ROWS])
    blocks = torch.block_diag(*(torch.ones(len(row), len(row)).tril() for row in ROWS)).bool()[None, None]
    for options in ({"position_ids": positions[None]}, {"attention_mask": blocks}):
        output = model(ids, labels=ids, **options)
        close(output.logits[0], wanted)
        assert float(output.loss) == pytest.approx(loss, abs=1e-4)


@pytest.mark.parametrize("name", ["learned", "pointer"])
@torch.no_grad()
def test_the_cache_kept_logits_and_shifted_labels(name, exports):
    model, wanted = exports.model(name), exports.log_probs(name)[0]
    cache = model(IDS[:, :5]).cache
    cache.batch_repeat_interleave(2)
    close(model(IDS[:, 5:].expand(2, -1), past_key_values=cache).logits[1], wanted[5:])
    close(model(IDS, logits_to_keep=2).logits[0], wanted[-2:])
    close(model(IDS, logits_to_keep=torch.tensor([1, 4])).logits[0], wanted[[1, 4]])
    targets = IDS.flip(1)
    close(model(IDS, labels=IDS, shift_labels=targets).loss, F.nll_loss(wanted, targets[0]))


def test_embeddings_stand_for_their_tokens(exports):
    model, (ids, mask) = exports.model("learned"), padded("left")
    embeddings = model.get_input_embeddings()(ids)
    close(model(inputs_embeds=embeddings, attention_mask=mask).logits[mask], torch.cat(exports.log_probs("learned")))
    options = {"attention_mask": mask, "max_new_tokens": 5}
    assert torch.equal(model.generate(inputs_embeds=embeddings, **options), model.generate(ids, **options)[:, -5:])


@pytest.mark.parametrize(
    ("name", "options", "reason"),
    [
        ("rotary", {"position_ids": 2 * torch.arange(9)[None]}, "stretch"),
        ("learned", {"position_ids": 3 + torch.arange(9)[None]}, "shift"),
        ("tied", {"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1, 1, 1]])}, "between tokens"),
        ("tied", {"attention_mask": torch.ones(1, 12)}, "shape"),
        ("tied", {"attention_mask": torch.zeros(1, 1, 9, 9)}, "can hide only"),
        ("tied", {"attention_mask": torch.full((1, 1, 9, 9), -1.0).triu(1)}, "can hide only"),
        ("tied", {"position_ids": torch.arange(9)[None] % 5, "use_cache": True}, "drop the cache"),
        ("tied", {"inputs_embeds": torch.zeros(1, 9, 48)}, "exactly one"),
        ("pointer", {"input_ids": None, "inputs_embeds": torch.zeros(1, 9, 48)}, "reads the tokens"),
    ],
)
def test_what_would_be_ignored_is_refused(name, options, reason, exports):
    with pytest.raises(ValueError, match=reason):
        exports.model(name)(**{"input_ids": IDS} | options)


@pytest.mark.parametrize("name", ["tied", "t5", "pointer"])
@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_runs_layers_again_for_the_same_gradients(name, reentrant, exports):
    found = []
    for checkpointed in (False, True):
        model, calls = exports.model(name).train(), []
        if checkpointed:
            model.activation_checkpointing_enable({"use_reentrant": reentrant})
        model.decoder.layers[0].fc1.register_forward_pre_hook(lambda *_, calls=calls: calls.append(1))
        torch.manual_seed(0)
        model(IDS, labels=IDS, use_cache=checkpointed).loss.backward()
        assert len(calls) == 1 + checkpointed
        found.append([weight.grad for weight in model.parameters()])
    close(*found)


@pytest.mark.parametrize("name", ["tied", "pointer"])
def test_resized_embeddings_keep_the_old_tokens_and_are_saved(name, exports, tmp_path):
    model = exports.model(name)
    before, size = model(IDS, output_hidden_states=True).hidden_states[-1], model.config.vocab_size
    model.resize_token_embeddings(size + 8, mean_resizing=name == "tied")
    close(model(IDS, output_hidden_states=True).hidden_states[-1], before)
    assert (model.lm_head.weight is model.get_input_embeddings().weight) == (name == "tied")
    assert model.get_input_embeddings().weight[size:].abs().max() < 0.5
    model.save_pretrained(tmp_path)
    ids = torch.tensor([[EOS, size + 7, 9]])
    assert model(ids).logits.shape == (1, 3, size + 8)
    close(load(tmp_path)(ids).logits, model(ids).logits)
    with pytest.raises(ValueError, match="can't be resized"):
        exports.model("adaptive").resize_token_embeddings(size + 8)


@pytest.mark.parametrize("name", ["t5", "learned", "pointer", "adaptive", "normed"])
def test_a_device_map_may_offload_any_part(name, exports, tmp_path):
    model, wanted = exports.model(name), exports.log_probs(name)[0]
    room = {"cpu": int(0.8 * model.get_memory_footprint())}
    split = exports.model(name, device_map="auto", max_memory=room, offload_folder=tmp_path)
    assert {*split.hf_device_map.values()} == {"cpu", "disk"}
    close(split(IDS).logits[0], wanted)
    with torch.no_grad():
        close(split(IDS, use_cache=True).logits[0], wanted)
    if name != "adaptive":
        close(accelerate.cpu_offload(model, "cpu")(IDS).logits[0], wanted)


@torch.no_grad()
def test_a_steps_attention_has_a_weight_for_each_key_that_the_cache_has_dropped(exports):
    model = exports.model("normed")
    cache = model(IDS[:, :-1], use_cache=True).past_key_values
    step = model(IDS[:, -1:], past_key_values=cache, output_attentions=True).attentions
    assert len(cache.kv_caches[0]) < IDS.size(1)
    for ours, whole in zip(step, model(IDS, use_cache=False, output_attentions=True).attentions, strict=True):
        close(ours, whole[:, :, -1:])


def test_a_layer_on_another_device_gets_all_its_inputs_there(exports):
    model, (ids, mask) = exports.model("t5"), padded("left")
    for module in (model.decoder.layers[-1], model.decoder.layer_norm):
        add_hook_to_module(module.to("meta"), AlignDevicesHook("meta"))
    assert model.base_model(ids, mask).last_hidden_state.is_meta


@pytest.mark.parametrize(
    ("name", "side", "options"),
    [
        ("pointer", "left", {"per_device_train_batch_size": 3}),
        ("tied", "right", {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}),
        ("adaptive", "right", {"per_device_train_batch_size": 3, "label_smoothing_factor": 1e-7}),
    ],
)
def test_trainer_reports_the_mean_loss_of_the_tokens(name, side, options, exports, tmp_path):
    tokenizer = exports.tokenizer(name)
    tokenizer.padding_side = side
    settings = TrainingArguments(tmp_path, max_steps=1, learning_rate=0, **QUIET, **options)
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, mlm=False)
    trainer = Trainer(exports.model(name), settings, collator, dataset())
    assert trainer.train().training_loss == pytest.approx(exports.loss(name), abs=1e-4)
    trainer.model.config.use_cache = True
    assert trainer.predict(dataset()).predictions.shape == (3, 9, trainer.model.config.vocab_size)


def sft(exports, model, folder, lora=None, **options):
    settings = trl.SFTConfig(folder, logging_steps=1, **QUIET | options)
    tokenizer = exports.tokenizer("tied")
    trainer = trl.SFTTrainer(model, settings, train_dataset=dataset(), processing_class=tokenizer, peft_config=lora)
    trainer.train()
    return trainer.model, [row["loss"] for row in trainer.state.log_history if "loss" in row]


@pytest.mark.parametrize("options", [{}, {"packing": True}, {"padding_free": True, "max_length": None}])
def test_sft_starts_at_the_checkpoints_loss_and_lowers_it(options, exports, tmp_path):
    _, losses = sft(exports, exports.model("rotary"), tmp_path, max_steps=3, learning_rate=1e-3, **options)
    assert losses[0] == pytest.approx(exports.loss("rotary"), abs=1e-3)
    assert losses[2] < losses[0] - 0.1


@pytest.mark.parametrize("name", ["pointer", "adaptive"])
def test_sft_refuses_a_model_whose_output_it_would_bypass(name, exports, tmp_path):
    with pytest.raises(ValueError, match="train with transformers' Trainer"):
        sft(exports, exports.model(name), tmp_path, max_steps=1)


def test_lora_trains_and_is_saved_and_merged(exports, tmp_path):
    lora, ids = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear"), torch.tensor(ROWS[2:])
    model, losses = sft(exports, exports.model("tied"), tmp_path, lora, max_steps=3, learning_rate=1e-2)
    assert losses[0] == pytest.approx(exports.loss("tied"), abs=1e-3)
    tuned, base = model.eval()(ids).logits, exports.log_probs("tied")[2]
    assert (tuned[0] - base).abs().max() > 0.1
    model.save_pretrained(tmp_path / "adapter")
    again = peft.PeftModel.from_pretrained(exports.model("tied"), tmp_path / "adapter")
    with again.disable_adapter():
        close(again(ids).logits[0], base)
    again.merge_and_unload().save_pretrained(tmp_path / "merged")
    close(load(tmp_path / "merged")(ids).logits, tuned)


@pytest.mark.parametrize("name", ["adaptive", "pointer"])
def test_merging_lora_changes_nothing_in_the_other_output_layers(name, exports):
    model = peft.get_peft_model(
        exports.model(name), peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    )
    wanted = model(IDS).logits
    close(model.merge_and_unload()(IDS).logits, wanted)


@pytest.mark.parametrize("name", ["rotary", "pointer"])
def test_the_default_cache_leaves_gradients_alone(name, exports):
    model = exports.model(name)
    losses = (model(IDS, labels=IDS, use_cache=wanted).loss for wanted in (None, False))
    close(*(torch.autograd.grad(loss, [*model.parameters()]) for loss in losses))


def test_trl_can_switch_dropout_off(exports):
    model = exports.model("t5").train()
    assert not torch.equal(model(IDS).logits, model(IDS).logits)
    trl.trainer.utils.disable_dropout_in_model(model)
    close(copy.deepcopy(model)(IDS).logits[0], exports.log_probs("t5")[0])


def test_a_token_that_fine_tuning_made_the_end_is_generated(exports):
    model = exports.model("tied")
    model.generation_config.eos_token_id = [BOS]
    written = model.generate(IDS, max_new_tokens=5, sequence_bias={(BOS,): 99.0})
    assert written[0, 9:].tolist() == [BOS]


def test_a_small_step_changes_a_bloom_export_no_more_than_the_network(exports, tmp_path):
    changes = {}
    for format in ("bloom", "transformers"):
        model, _ = sft(exports, load(exports.folder("tied", format)), tmp_path, max_steps=1, learning_rate=5e-5)
        changes[format] = (model.eval()(IDS).logits[0].log_softmax(-1) - exports.log_probs("tied")[0]).abs().mean()
    assert 0.1 < changes["bloom"] / changes["transformers"] < 1.5
