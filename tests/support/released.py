"""What the first release offered and computed. test_released.py holds every later one to it.

Run as a script, with that release on the path, this wrote tests/support/format-1/{interface.json,runs}.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import torch

FORMAT_1 = Path(__file__).parent / "format-1"

HALF_WAY, FINISHED = 12, 16
SHAPE = (
    "--user-dir alibi_plugin --task language_modeling --arch transformer_lm_alibi_tiny --decoder-embed-dim 8 "
    "--decoder-ffn-embed-dim 12 --decoder-attention-heads 2 --tokens-per-sample 16 --max-tokens 128 --optimizer adam "
    "--adam-eps 1e-3 --lr 0.02 --criterion fused_cross_entropy --num-workers 0 --no-epoch-checkpoints "
    "--disable-validation --cpu"
)
RUNS = {name: f"--position {name}" for name in ("alibi", "sinusoidal", "learned", "rotary", "t5", "kerple", "none")} | {
    "adaptive": "--adaptive-input --adaptive-input-cutoff 8,16 --adaptive-softmax-cutoff 8,16 --tie-adaptive-weights "
    "--tie-adaptive-proj --adaptive-input-factor 2 --adaptive-softmax-factor 2 --adaptive-softmax-dropout 0.1",
    "options": "--alibi-trainable-slopes --attention-window 9 --post-norm --activation-fn gelu --layernorm-embedding "
    "--decoder-input-dim 6 --decoder-output-dim 6 --share-decoder-input-output-embed --decoder-layerdrop 0.2 "
    "--activation-dropout 0.1",
}
# Release 0.1.0 wrote these in runs/validated, where each has its checkpoint of update 15, and its outputs at 20.
VALIDATED = {
    "bf16": "--bf16 --store-ema --ema-fp32 --lr-scheduler inverse_sqrt --warmup-updates 4",
    "restored": "--restore-file alibi.pt --update-freq 2 --max-tokens 64",
}


@torch.no_grad()
def log_probs(checkpoint):
    """Every word's, at each position of a text that is longer than the training length where the method allows."""
    import alibi_plugin

    model = alibi_plugin.load(checkpoint).model
    tokens = (torch.arange(min(40, model.max_positions()))[None] ** 2 + 3) % 19 + 4
    return model.get_normalized_probs(model(tokens), log_probs=True)[0]


def flags(parser, command=""):
    """For each command, every spelling of each flag with what it takes."""
    found = {command: {}}
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for name, subparser in action.choices.items():
                found |= flags(subparser, f"{command} {name}".strip())
        else:
            takes = {"nargs": action.nargs, "required": action.required, "choices": list(action.choices or [])}
            found[command] |= dict.fromkeys(action.option_strings or [action.dest], takes)
    return found


def interface():
    from alibi_plugin import cli
    from alibi_plugin.models.model import ARCHITECTURES, AlibiLanguageModel

    AlibiLanguageModel.add_args(model_flags := argparse.ArgumentParser())
    return {
        "flags": flags(cli._parser()) | flags(model_flags, "fairseq-train"),
        "architectures": ARCHITECTURES,
    }


def _record():
    import helpers

    (FORMAT_1 / "interface.json").write_text(json.dumps(interface()) + "\n")
    folder, expected = FORMAT_1 / "runs", {}
    folder.mkdir()

    def run(words):
        subprocess.run([sys.executable, "-m", *words.split()], cwd=folder, check=True, capture_output=True)

    (folder / "text").write_text(helpers.chain_text(60, words=20))
    run("alibi_plugin prepare text --valid text --tokenizer none --destdir corpus")
    for name, own_flags in RUNS.items():
        last = folder / "run" / "checkpoint_last.pt"
        for updates in (HALF_WAY, FINISHED):
            run(f"fairseq_cli.train corpus --save-dir run {SHAPE} {own_flags} --max-update {updates}")
            expected[name, updates] = log_probs(last)
            if updates == HALF_WAY:
                (folder / f"{name}.pt").write_bytes(last.read_bytes())
        subprocess.run(["rm", "-r", last.parent], check=True)
    (folder / "text").unlink()
    torch.save(expected, folder / "log-probs.pt")


if __name__ == "__main__":
    _record()
