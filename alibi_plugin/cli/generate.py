"""Continue prompts: greedily, by sampling, or with a beam."""

import io
import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from alibi_plugin.cli import arguments
from alibi_plugin.errors import UserError
from alibi_plugin.evaluation.options import TextOptions
from alibi_plugin.options import Decoding, positive
from alibi_plugin.text.containers import InputFile
from alibi_plugin.text.encoding import check_encoding, check_is_text, choose_codec, cleaned, opened_text


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT", help="a checkpoint")
    add("--prompt", action="append", metavar="TEXT", help="repeat the flag for several prompts")
    add("--prompt-file", dest="prompt", action="append", type=Path, metavar="FILE", help="a whole file; - is stdin")
    arguments.add_options(parser, TextOptions, only=("encoding",))
    arguments.add_options(parser, Decoding)
    add("--batch-size", type=positive, default=16, metavar="N", help="prompts at a time")
    add("--json-lines", action="store_true", help='print {"prompt": …, "text": …} for each prompt')
    add("--data", metavar="DIR", help="the corpus, if the checkpoint has no dictionary in it or beside it")
    arguments.add_model_options(parser)


def run(args: Namespace) -> None:
    decoding = arguments.settings(Decoding, args)
    if not args.prompt:
        raise UserError("there is no prompt; give --prompt TEXT or --prompt-file FILE")
    prompts = [_read_prompt(each, args.encoding) if isinstance(each, Path) else each for each in args.prompt]
    model = arguments.language_model(args)
    for start in range(0, len(prompts), args.batch_size):
        batch = prompts[start : start + args.batch_size]
        for index, (prompt, text) in enumerate(zip(batch, model.generate(batch, **vars(decoding)), strict=True)):
            if args.json_lines:
                print(json.dumps({"prompt": prompt, "text": text}))
            else:
                print("\n" + text if start + index else text)


@dataclass(frozen=True)
class _ReadOnce(InputFile):
    """A pipe can be read only once, and choosing the encoding takes several looks."""

    content: bytes = b""

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader]:
        yield io.BufferedReader(io.BytesIO(self.content))


def _read_prompt(path: Path, encoding: str | None) -> str:
    if encoding is not None:
        check_encoding(encoding)
    if str(path) == "-":
        file: InputFile = _ReadOnce(Path("standard input"), content=sys.stdin.buffer.read())
    elif path.exists():
        file = InputFile(path) if path.is_file() else _ReadOnce(path, content=path.read_bytes())
    else:
        raise UserError(f"--prompt-file {path} does not exist; check the path")
    codec = choose_codec(file, encoding)
    with opened_text(file, codec) as opened:
        text = opened.read()
    check_is_text(text, file.name)
    whole_lines = "".join(cleaned([text], file.name, codec))
    return whole_lines if text.endswith("\n") else whole_lines.removesuffix("\n")
