"""Under `--arch transformer_lm_alibi`, --finetune-from-model supplies the model's settings that are not typed."""

from argparse import Namespace
from pathlib import Path
from typing import Any

from alibi_plugin.checkpoints import reading
from alibi_plugin.checkpoints.checkpoint import model_flags, recorded_flags
from alibi_plugin.errors import UserError
from alibi_plugin.network import NetworkConfig
from alibi_plugin.network.config import ARCHITECTURE, CHANGEABLE
from alibi_plugin.positions import position_class
from alibi_plugin.positions.base import parse_options, with_options
from alibi_plugin.text.vocabulary import Vocabulary
from alibi_plugin.training.text import shard_folders

_OF_THE_METHOD = ("position", "position_options", "alibi_slopes", "alibi_trainable_slopes")
_NOT_INHERITED = (CHANGEABLE - {"quant_noise_pq"}) | {"_name", "add_bos_token", *_OF_THE_METHOD}


def inherit_settings(args: Namespace) -> None:
    """fairseq calls this with the parsed command line, where a model's flag that was not typed is absent."""
    if not (getattr(args, "finetune_from_model", None) and hasattr(args, "max_update") and args.data):
        return
    # Once the run has saved, it no longer needs the file that it began from.
    last = Path(args.save_dir, f"checkpoint_last{args.checkpoint_suffix}.pt")
    restored = [] if args.restore_file == "checkpoint_last.pt" else [Path(args.restore_file)]
    sources = (*restored, last, Path(args.finetune_from_model))
    if not (path := next(filter(Path.is_file, sources), None)):
        return
    state, vocabulary = reading.read_checkpoint(path, verify=False), Vocabulary.from_folder(shard_folders(args.data)[0])
    reading.check_not_from_fork(state, path)
    reading.check_vocabulary(state, path, vocabulary)
    config = NetworkConfig.from_flags(model_flags(state, path), vocabulary.symbols)
    is_stock = not str(reading.settings(state, "model").get("_name")).startswith(ARCHITECTURE)
    if not (hasattr(args, "position") or is_stock or config.position == "alibi"):
        raise UserError(
            f"{path} was trained with --position {config.position}; add that, or --position alibi to change it"
        )
    inherited = {name: value for name, value in recorded_flags(config).items() if name not in _NOT_INHERITED}
    if getattr(args, "position", "alibi") == config.position:
        inherited |= _method_settings(config, args)
    args.add_bos_token |= config.add_bos_token
    vars(args).update(inherited | vars(args))


def _method_settings(config: NetworkConfig, args: Namespace) -> dict[str, Any]:
    method = position_class(config.position)
    if method.learns_embeddings and not args.max_target_positions:
        args.max_target_positions = config.max_target_positions or config.tokens_per_sample + config.add_bos_token
    if config.position_options and hasattr(args, "position_options"):
        trained = vars(parse_options(method.Options, config.position_options))
        changed = {name: value for name, value in trained.items() if value != getattr(method.Options, name)}
        args.position_options = with_options(args.position_options, changed)
    return {name: getattr(config, name) for name in _OF_THE_METHOD}
