"""Real training under SIGKILL and SIGTERM."""

import pytest

from tests.launch.kills import run_trials
from tests.launch.launchers import Launcher, losses, train_command

pytestmark = pytest.mark.ranks


@pytest.mark.fresh
@pytest.mark.slow
def test_seeded_kills_change_no_loss_and_leave_no_process(tmp_path):
    # This seed aims at a rank and at the launcher, each during a save.
    kills, failures = run_trials(
        tmp_path, num_kills=2, kills_per_run=2, seed=2, overrides=["model.num_layers=1"]
    )
    assert not failures, failures[0]
    assert kills.total() == 2 and {victim for victim, _ in kills} == {"rank", "launcher"}


def test_sigterm_saves_the_last_step_that_was_taken(tmp_path):
    command = train_command(f"run.dir={tmp_path}", "train.steps=100000", "checkpoint.every=0")
    with Launcher(command) as launcher:
        launcher.until(lambda: losses(tmp_path))
        launcher.process.terminate()
        assert launcher.wait() == 143
        assert "Traceback" not in launcher.output
    last_step, _ = losses(tmp_path)[-1]
    assert [folder.name for folder in (tmp_path / "checkpoints").iterdir()] == [f"step-{last_step:08d}"]
