"""What a run reports as it goes."""

import os
import pty
import re
import subprocess
import sys
import termios
from contextlib import suppress

import torch
from helpers import (
    BIN,
    fairseq_train,
    train_words,
)


def test_a_terminal_shows_one_line_for_the_whole_run(corpus, tmp_path):
    words = train_words(
        corpus, tmp_path, "--max-tokens 2048 --max-update 12 --valid-lengths 64 --log-file", tmp_path / "log"
    )
    del words[words.index("--log-format") : words.index("--log-format") + 2]
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 120))
    process, shown = subprocess.Popen([BIN / "fairseq-train", *words], stdout=theirs, stderr=theirs), b""
    os.close(theirs)
    with suppress(OSError):
        while chunk := os.read(ours, 4096):
            shown += chunk
    assert process.wait() == 0, shown
    assert shown.count(b"\n") == 4, shown
    first, bar, best, last = shown.decode().strip().split("\r\n")
    assert first.startswith("Training") and last == f"The checkpoints are in {tmp_path}."
    assert best.endswith("checkpoint_best.pt is from update 12")
    assert re.search(
        r"100%.*update 12 of 12, loss \d\.\d\d, valid \d\.\d\d, at 64 \d\.\d\d, 00:00 left", bar.split("\r")[-1]
    )
    assert "num_updates 12" in (tmp_path / "log").read_text()


def test_counting_an_update_reads_no_tensor(corpus, tmp_path, monkeypatch):
    """On a GPU each read would make the host wait. The rows at --log-interval need one, and there is none here."""
    reads = []

    def watched(name, real):
        def read(tensor):
            if "alibi_plugin/training" in sys._getframe(1).f_code.co_filename:
                reads.append(name)
            return real(tensor)

        return read

    def reads_in(updates):
        reads.clear()
        fairseq_train(corpus, tmp_path / str(updates), "--update-freq 2 --log-interval 99 --max-update", updates)
        return len(reads)

    for name in ("item", "tolist", "__float__", "__int__", "__bool__"):
        monkeypatch.setattr(torch.Tensor, name, watched(name, getattr(torch.Tensor, name)))
    assert reads_in(2) == reads_in(6) > 0
