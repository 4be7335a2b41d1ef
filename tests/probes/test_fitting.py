"""Running the probes' jobs side by side."""

import os
import signal
import time
from functools import partial

import pytest
from helpers import ROOT

from alibi_plugin.errors import UserError
from alibi_plugin.probes.fitting import run_seeds
from alibi_plugin.probes.settings import RecallSettings


def job(settings, folder, seed, advance):
    """The first would go on for a minute. Once it runs, the second ends as the folder's name says."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        advance(1)
        time.sleep(0.01)
        if seed == 1:
            (folder / "started").touch()
        elif (folder / "started").exists():
            if folder.name == "failure":
                raise UserError("diverged")
            if folder.name == "death":
                os._exit(1)
            return os.kill(os.getppid(), signal.SIGINT)
    return (folder / "ran to the end").touch()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "error", "message"),
    [("failure", UserError, "diverged"), ("death", UserError, "lower --workers"), ("ctrl-c", KeyboardInterrupt, None)],
)
def test_the_other_jobs_end_at_once(tmp_path, monkeypatch, request, ending, error, message):
    monkeypatch.syspath_prepend(ROOT)  # where the workers find this module
    (folder := tmp_path / ending).mkdir()
    request.addfinalizer(partial(signal.signal, signal.SIGINT, signal.getsignal(signal.SIGINT)))
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background jobs ignore it
    with pytest.raises(error, match=message):
        run_seeds(job, RecallSettings(seeds=[1, 2]), [folder], workers=2)
    assert [path.name for path in folder.iterdir()] == ["started"]
