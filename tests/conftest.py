import copy
import gc
import os

# Tests run side by side, and models this small gain nothing from threads.
os.environ["OMP_NUM_THREADS"] = "1"

import helpers
import pytest
import torch
from hypothesis import settings
from omegaconf import ValueNode

torch.set_num_threads(1)
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
gc.freeze()


def _copy_value_but_not_its_tree(self, copied, memo):
    vars(copied).update(vars(self), _metadata=copy.deepcopy(self._metadata, memo))
    vars(copied)["_parent"] = memo.get(id(self._parent), self._parent)


# omegaconf 2.0 copies a whole config with each value in it, which is most of the time of a small run.
# Commands in other processes use it unchanged.
ValueNode._deepcopy_impl = _copy_value_but_not_its_tree


@pytest.fixture(scope="session")
def texts(tmp_path_factory):
    folder = tmp_path_factory.mktemp("texts")
    for seed, (split, lines) in enumerate({"train": 400, "valid": 25, "test": 10}.items()):
        (folder / f"{split}.txt").write_text(helpers.chain_text(lines, seed))
    return folder


@pytest.fixture(scope="session")
def corpus(texts, tmp_path_factory):
    folder = tmp_path_factory.mktemp("corpus") / "data"
    helpers.alibi_lm("prepare", texts, "--tokenizer none --destdir", folder)
    return folder


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """A checkpoint for the given flags, trained once."""
    made = {}

    def train(flags="", **arch):
        key = (flags, *arch.values())
        if key not in made:
            made[key] = helpers.fairseq_train(corpus, tmp_path_factory.mktemp("run"), "--max-update 30", flags, **arch)
        return made[key]

    return train
