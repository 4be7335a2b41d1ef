"""Small corpora, small models, and the real commands, run in this process or in another."""

import io
import json
import os
import random
import subprocess
import sys
import sysconfig
from argparse import Namespace
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from fairseq import options
from fairseq.data import Dictionary
from fairseq.dataclass.utils import convert_namespace_to_omegaconf
from fairseq.distributed import utils as distributed_utils
from fairseq.models.transformer_lm import TransformerLanguageModel
from fairseq_cli import eval_lm, preprocess, train

from alibi_plugin import cli
from alibi_plugin.checkpoints.reading import read_checkpoint
from alibi_plugin.data.corpus import read_split
from alibi_plugin.devices import Ranks
from alibi_plugin.experiments import demo
from alibi_plugin.models.flags import AlibiFlags
from alibi_plugin.models.model import AlibiLanguageModel
from alibi_plugin.positions import POSITIONS
from alibi_plugin.text.codec import TextCodec
from alibi_plugin.text.vocabulary import Vocabulary

ROOT = Path(__file__).parents[2]
BIN = Path(sysconfig.get_path("scripts"))
SHARED = ROOT.parent / "shared" / "data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs the reference corpora in ../shared/data")
needs_triton = pytest.mark.skipif(not find_spec("triton"), reason="needs Triton")
TRITON = tuple(map(int, version("triton").split(".")[:2])) if find_spec("triton") else ()
# Before 3.7, the interpreter can't run a loop with a loaded bound on current NumPy.
INTERPRETS = TRITON >= (3, 7) and os.environ.get("TRITON_INTERPRET") == "1"
needs_interpreter = pytest.mark.skipif(not INTERPRETS, reason="needs the interpreter of Triton 3.7")

METHODS = list(POSITIONS)
RELATIVE_METHODS = [name for name, method in POSITIONS.items() if not method.absolute]
TRAIN_LENGTH = 16
BEATS_GUESSING = 60  # a perplexity on `chain_text`, where knowing only how common each word is gives about 68
SMALL = "--decoder-layers 2 --decoder-embed-dim 32 --decoder-ffn-embed-dim 48 --decoder-attention-heads 4"
ADAPTIVE = (
    "--adaptive-input --adaptive-input-cutoff 16,40 --adaptive-softmax-cutoff 16,40 --adaptive-input-factor 2 "
    "--adaptive-softmax-factor 2 --tie-adaptive-weights --tie-adaptive-proj --criterion fused_cross_entropy"
)
UPSTREAM_WIDTHS = "--decoder-input-dim 32 --decoder-output-dim 32"
BINARIES = ["dict.txt", *(f"{split}.{kind}" for split in ("train", "valid", "test") for kind in ("bin", "idx"))]
WRAPPED = (
    "It was late in the autumn when the two travellers came down from the\n"
    "hills and saw the lights of the town spread out below them, and for a\n"
    "while neither of them spoke, since each was thinking of the long road\n"
    "behind.\n\n"
) * 5


def chain_text(lines, seed=0, words=70):
    """Each word follows from the two before it, so that context and order matter to a model."""
    draw, text = random.Random(seed), []
    for _ in range(lines):
        line = [draw.randrange(words), draw.randrange(words)]
        for _ in range(draw.randrange(40)):
            line.append(draw.choice([line[-2], (line[-1] * 3 + 1) % words, draw.randrange(words)]))
        text.append(" ".join(f"w{word}" for word in line) + "\n")
    return "".join(text)


def dictionary(words=60):
    made = Dictionary()
    for word in range(words - len(made)):
        made.add_symbol(f"w{word}")
    return made


def small_model(words=60, seed=0, **flags):
    """In evaluation mode, with every weight random, so that no mistake hides behind a zero."""
    sizes = {"decoder_layers": 2, "decoder_embed_dim": 32, "decoder_ffn_embed_dim": 48, "decoder_attention_heads": 4}
    task = {"tokens_per_sample": TRAIN_LENGTH, "add_bos_token": False, "max_target_positions": None, "tpu": False}
    table = {"max_target_positions": 700} if flags.get("position") == "learned" else {}
    torch.manual_seed(seed)
    config = AlibiFlags(**sizes | task | table | {"dropout": 0.0} | flags)
    model = AlibiLanguageModel.from_config(Namespace(**vars(config)), dictionary(words), dictionary(words))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.1 * torch.randn_like(weight)
    return model.eval()


def random_tokens(*shape, words=60, seed=0):
    return torch.randint(4, words, shape, generator=torch.Generator().manual_seed(seed))


def words_of(*parts):
    """Strings are split at spaces; paths and numbers stay whole."""
    return [word for part in parts for word in (part.split() if isinstance(part, str) else [str(part)])]


def train_words(data, save_dir, *flags, arch="transformer_lm_alibi_tiny"):
    defaults = (
        f"--user-dir alibi_plugin --task language_modeling --arch {arch} {SMALL} --tokens-per-sample {TRAIN_LENGTH} "
        "--max-tokens 256 --optimizer adam --lr 0.01 --max-update 4 --num-workers 0 --no-epoch-checkpoints "
        "--log-format json --log-interval 1 --cpu"
    )
    return words_of(data, defaults, "--save-dir", save_dir, *flags)


def parsed(parser, words):
    with mock.patch.object(sys, "argv", ["fairseq", *words]):
        return convert_namespace_to_omegaconf(options.parse_args_and_arch(parser()))


def run_fairseq_train(words):
    distributed_utils.call_main(parsed(options.get_training_parser, words), train.main)


def fairseq_train(data, save_dir, *flags, **arch):
    """Returns the last checkpoint's path."""
    run_fairseq_train(train_words(data, save_dir, *flags, **arch))
    return Path(save_dir) / "checkpoint_last.pt"


def fairseq_eval_lm(data, checkpoint, *flags):
    """Returns the perplexity."""
    words = words_of(
        data, "--path", checkpoint, "--user-dir alibi_plugin --gen-subset valid --num-workers 0 --cpu", *flags
    )
    return float(eval_lm.main(parsed(options.get_eval_lm_parser, words))["perplexity"])


def alibi_lm(*parts):
    assert cli.main(words_of(*parts)) == 0


def evaluate(tmp_path, *parts):
    alibi_lm("eval", *parts, "--json", tmp_path / "scores.json")
    return json.loads((tmp_path / "scores.json").read_text())["results"]


def refusal(capsys, *parts):
    """The one line that a failing `alibi-lm` command prints."""
    capsys.readouterr()
    try:
        status = cli.main(words_of(*parts))
    except SystemExit as stop:
        status = stop.code
    out, err = capsys.readouterr()
    assert status not in (0, None)
    assert not out
    (line,) = err.splitlines()
    return line


def run(program, *parts, status=0, **options):
    """Another process. Returns all that it printed."""
    words = [str(BIN / program), *words_of(*parts)]
    done = subprocess.run(words, text=True, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, timeout=400, **options)
    assert done.returncode == status, done.stdout[-3000:]
    return done.stdout


def weights(checkpoint):
    state = read_checkpoint(checkpoint, mmap=False)["model"]
    return {name: value for name, value in state.items() if not name.endswith("_float_tensor")}  # uninitialised


def assert_same_weights(first, second, tolerance=0.0):
    torch.testing.assert_close(weights(first), weights(second), atol=tolerance, rtol=0)


def updates_of(checkpoint):
    return read_checkpoint(checkpoint, verify=False)["optimizer_history"][-1]["num_updates"]


def metrics_of(folder, split=None):
    """Without the seconds, which differ from run to run."""
    rows = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    return [row | {"seconds": None} for row in rows if split in (None, row["split"])]


def contents(folder):
    """Changes if anything in it is written."""
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def prepare_text(folder, train, valid, *flags):
    """Returns the corpus."""
    folder.mkdir(parents=True, exist_ok=True)
    for split, text in (("train", train), ("valid", valid)):
        (folder / f"{split}.txt").write_text(text)
    texts = folder / "train.txt", "--valid", folder / "valid.txt"
    tokenizer = "" if "--srcdict" in flags else "--tokenizer none"
    alibi_lm("prepare", *texts, tokenizer, "--overwrite --destdir", folder / "data", *flags)
    return folder / "data"


def altered(checkpoint, path, change):
    state = torch.load(checkpoint)
    change(state)
    torch.save(state, path)
    return path


def upstream_twin(model, **more):
    config = model.decoder.config
    flags = (
        vars(AlibiFlags(tpu=False))
        | config.canonical()
        | {
            "decoder_normalize_before": not config.post_norm,
            "decoder_learned_pos": config.position == "learned",
            "no_token_positional_embeddings": config.position == "none",
        }
    )
    task = SimpleNamespace(source_dictionary=dictionary(), target_dictionary=dictionary())
    upstream = TransformerLanguageModel.build_model(Namespace(**flags | more), task)
    upstream.load_state_dict(model.state_dict(), strict=True)
    return upstream.eval()


def upstream_preprocess(*flags):
    preprocess.main(options.get_preprocessing_parser().parse_args(words_of("--only-source", *flags)))


def assert_same_files(first, second, names=BINARIES):
    assert [name for name in names if (first / name).read_bytes() != (second / name).read_bytes()] == []


def text_of(folder, split):
    return TextCodec(Vocabulary.from_folder(folder)).decode(read_split(folder, split).ids.tolist())


def wordpiece_vocabulary(path):
    letters = "abcdefghijklmnopqrstuvwxyz0123456789"
    path.write_text(
        "\n".join(["[PAD]", "[UNK]", "[CLS]", "the", "cafe", *",.'[]", *letters, *(f"##{each}" for each in letters)])
    )
    return path


def as_parquet(**columns):
    import pyarrow
    from pyarrow import parquet

    parquet.write_table(pyarrow.table(columns), buffer := io.BytesIO())
    return buffer.getvalue()


class Unjoined(Ranks):
    """One rank's share, in this process."""

    def total(self, part):
        return part


def copy_smallest_modules(folder, copy=demo._copy_standard_library):
    """In place of the demo's whole text."""
    copy(folder)
    for module in sorted(folder.iterdir(), key=lambda each: each.stat().st_size)[70:]:
        module.unlink()
