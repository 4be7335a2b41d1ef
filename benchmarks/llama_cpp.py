"""Generation beside llama.cpp's `llama-bench`, which must be on the PATH, on one random model and its F32 export.

The model has 12 layers × 768, 12 heads and 16,000 subwords. The export is checked in llama.cpp as it is written.
"""

import json
import shutil
import subprocess
import tempfile
from copy import deepcopy
from pathlib import Path

import torch
from commands import run, write_zipf_text
from common import machine, seconds

import alibi_plugin
from alibi_plugin.network import DecodingState, Transformer
from alibi_plugin.reporting.tables import print_table

ROUNDS = {512: 5, 8192: 1}  # by context; llama.cpp takes minutes to read the longer
STEPS = 64
MODEL = (
    "--arch transformer_lm_alibi --decoder-layers 12 --decoder-embed-dim 768 --decoder-ffn-embed-dim 3072 "
    "--decoder-attention-heads 12 --activation-fn gelu_fast --tokens-per-sample 64"
)


def write_model(folder: Path) -> tuple[Path, Path]:
    write_zipf_text(folder / "text", 200_000, 30_000)
    run("alibi-lm", "prepare", folder / "text", "--vocab-size 16000 --destdir", folder / "data")
    training = "--optimizer sgd --lr 1e-6 --max-tokens 64 --max-update 1 --disable-validation --no-epoch-checkpoints"
    plugin = "--user-dir alibi_plugin --task language_modeling --num-workers 0 --cpu"
    run("fairseq-train", folder / "data", plugin, MODEL, training, "--save-dir", folder)
    checkpoint, export = folder / "checkpoint_last.pt", folder / "model.gguf"
    if "checked in llama.cpp" not in run("alibi-lm", "export --format gguf --path", checkpoint, "--out", export).output:
        raise SystemExit("the export was not checked; put all of llama.cpp's programs on the PATH")
    return checkpoint, export


def their_speed(export: Path, context: int) -> float:
    """Tokens a second in the best round, under llama.cpp's default settings."""
    flags = f"-p 0 -n {STEPS} -d {context} -r {ROUNDS[context]} -t {torch.get_num_threads()} -ngl 0 -o json"
    done = subprocess.run(["llama-bench", "-m", export, *flags.split()], capture_output=True, text=True, check=True)
    return max(json.loads(done.stdout)[0]["samples_ts"])


@torch.inference_mode()
def our_speed(network: Transformer, context: int) -> float:
    """As there, the tokens are random, and each step computes all the logits."""
    tokens, after_prompt = torch.randint(4, network.config.vocabulary, (1, context + STEPS)), DecodingState(12, 1)
    network.predict(tokens[:, :context], after_prompt, last=1)

    def one_round() -> float:
        state, log_probs = deepcopy(after_prompt), []
        time = seconds(lambda: log_probs.extend(network(each, state) for each in tokens[:, context:].split(1, dim=1)))
        if context <= 512 and not torch.allclose(log_probs[-1], network.predict(tokens, last=1).log_probs(), atol=1e-4):
            raise SystemExit("wrong result: a cached step differs from a full pass")
        return STEPS / time

    return max(one_round() for _ in range(ROUNDS[context]))


def main() -> None:
    if not shutil.which("llama-bench"):
        raise SystemExit("llama-bench is not on the PATH; docs/gguf.md says how to install llama.cpp")
    torch.manual_seed(0)
    table = []
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, export = write_model(Path(folder))
        network = alibi_plugin.load(checkpoint, device="cpu").network
        for context in ROUNDS:
            theirs, ours = their_speed(export, context), our_speed(network, context)
            speeds = {"llama.cpp, tokens/s": f"{theirs:.1f}", "ours, tokens/s": f"{ours:.1f}"}
            table.append({"tokens so far": f"{context:,}", **speeds, "speed-up": f"{ours / theirs:.2f}×"})
    print(machine(), end="\n\n")
    print_table(table, text_columns=0)


if __name__ == "__main__":
    main()
