"""One window through a BLOOM model: in `transformers`, and after `alibi-lm convert`. Each side is a process."""

import argparse
import json
import sys
import tempfile
import time
from pathlib import Path

from commands import run, write_zipf_text

SIZES = {"hidden_size": 512, "n_layer": 4, "n_head": 8, "vocab_size": 16_384}


def make_model(folder: Path, text: Path) -> None:
    import tokenizers
    import transformers

    specials = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>", "pad_token": "<pad>"}
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train([str(text)], 4000, show_progress=False, special_tokens=[*specials.values()])
    library = tokenizers.Tokenizer.from_str(trained.to_str())
    transformers.PreTrainedTokenizerFast(tokenizer_object=library, **specials).save_pretrained(folder)
    transformers.set_seed(0)
    transformers.BloomForCausalLM(transformers.BloomConfig(**SIZES)).save_pretrained(folder)


def score_with_transformers(folder: Path, text: Path, length: int) -> None:
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    ids = torch.tensor([tokenizer.bos_token_id, *tokenizer(text.read_text()).input_ids[:length]])
    started = time.perf_counter()
    with torch.inference_mode():
        nll = torch.nn.functional.cross_entropy(model(ids[None, :-1], use_cache=False).logits[0], ids[1:])
    print(json.dumps({"nll": float(nll), "tokens_per_second": length / (time.perf_counter() - started)}))


def compare(scratch: Path, length: int) -> str:
    theirs = run("python", Path(__file__), "--step score --lengths", length, "--folder", scratch)
    words = ("--text", scratch / "text", "--first-tokens", length, "--lengths", length, "--device cpu")
    ours = run("alibi-lm", "eval --path", scratch / "model.pt", *words, "--json", scratch / "ours.json")
    a, b = json.loads(theirs.output.splitlines()[-1]), json.loads((scratch / "ours.json").read_text())["results"][0]
    if not abs(a["nll"] - b["nll"]) < 1e-4:
        sys.exit(f"the losses differ at {length}: {a['nll']} and {b['nll']}")
    speeds = f"{a['tokens_per_second']:,.0f} | {b['tokens_per_second']:,.0f}"
    memory = f"{theirs.peak_bytes / 1e9:.2f} | {ours.peak_bytes / 1e9:.2f} | {ours.peak_bytes / theirs.peak_bytes:.0%}"
    return f"| {length:,} | {speeds} | {b['tokens_per_second'] / a['tokens_per_second']:.1f}× | {memory} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192])
    parser.add_argument("--step", choices=("make", "score"), help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.step:
        paths = args.folder / "model", args.folder / "text"
        return make_model(*paths) if args.step == "make" else score_with_transformers(*paths, *args.lengths)
    with tempfile.TemporaryDirectory() as name:
        write_zipf_text((scratch := Path(name)) / "text", max(64, *args.lengths) * 2, 30_000)
        run("python", Path(__file__), "--step make --folder", scratch)
        run("alibi-lm", "convert --path", scratch / "model", "--out", scratch / "model.pt")
        rows = [compare(scratch, length) for length in args.lengths]
    from common import machine  # last, since a child's peak memory, as the system reports it, starts at its parent's

    header = "| Tokens | `transformers`, tokens/s | Ours | Speed-up | `transformers`, GB | Ours | Share |"
    return print(f"{machine()}\n", header, "|" + "--:|" * 7, *rows, sep="\n")


if __name__ == "__main__":
    main()
