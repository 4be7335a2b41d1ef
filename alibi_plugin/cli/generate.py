"""Continue prompts: greedily, by sampling, or with a beam."""

import json
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path

from alibi_plugin.cli import arguments


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add("--path", type=Path, required=True, metavar="CKPT")
    add("--prompt", action="append", required=True, metavar="TEXT", help="repeat it for several prompts")
    add("--max-new-tokens", type=int, default=100, metavar="N", help="default: 100")
    add("--stop-at-newline", action="store_true", help="stop at the first line end")
    add("--beam", type=int, default=1, metavar="N", help="beam size (default: 1, which is greedy)")
    add("--sample", action="store_true", help="sample; the next three options imply it")
    add("--temperature", type=float, metavar="T")
    add("--top-k", type=int, metavar="K", help="draw from the K likeliest tokens")
    add("--top-p", type=float, metavar="P", help="draw from the likeliest tokens that together reach P")
    add("--seed", type=int, default=1, help="for sampling (default: 1)")
    add("--batch-size", type=arguments.positive, default=16, metavar="N", help="prompts at a time (default: 16)")
    add("--json-lines", action="store_true", help='print {"prompt": …, "text": …} for each prompt')
    add("--data", metavar="DIR", help="the corpus, if the checkpoint has no dictionary in it or beside it")
    arguments.add_model_options(parser)


def run(args: Namespace) -> None:
    arguments.import_user_dir(args)

    from alibi_plugin.language_model import LanguageModel
    from alibi_plugin.options import Decoding

    decoding = Decoding(**{each.name: getattr(args, each.name) for each in fields(Decoding)})
    model = LanguageModel(args.path, position=args.position, data=args.data, **arguments.model_options(args))
    for start in range(0, len(args.prompt), args.batch_size):
        prompts = args.prompt[start : start + args.batch_size]
        for index, (prompt, text) in enumerate(zip(prompts, model.generate(prompts, **vars(decoding)), strict=True)):
            if args.json_lines:
                print(json.dumps({"prompt": prompt, "text": text}))
            else:
                print("\n" + text if start + index else text)
