"""Whole runs: resuming, replaying, stopping, evaluating, and what is refused."""

import io
import shutil
import signal
import statistics
from dataclasses import replace

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.schema.checks import check_shape
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.launch.ranks.supervisor import Stopped, Supervisor
from hyperlaunch.run_folder.checkpoint.store import CheckpointStore
from hyperlaunch.sampling.embedded import EmbeddedSampler
from hyperlaunch.train.evaluate import evaluate_run
from hyperlaunch.train.trainer import train
from tests.ranks import on_ranks
from tests.reinforcement.making import REWARDS, assert_follows_the_formula, job_of, overrides_of, stored
from tests.sampling.vllm_server import serving
from tests.train.runs import column, rows, run_here
from tests.train.test_layouts import in_turn

pytestmark = pytest.mark.long
LONG = "train.steps=4 checkpoint.every=2 optimizer=adamw optimizer.lr=0.01"


@pytest.fixture
def on_sampling(monkeypatch):
    """Takes `hook(answers)`, which returns them or others. Gives the list of all calls' answers."""
    sample, calls = EmbeddedSampler.sample, []

    def install(hook=lambda answers: answers):
        def hooked(sampler, requests):
            calls.append(hook(sample(sampler, requests)))
            return calls[-1]

        monkeypatch.setattr(EmbeddedSampler, "sample", hooked)
        return calls

    return install


def as_if_killed(folder, name):
    """A copy of the run `whole` that has lost its last checkpoint."""
    shutil.copytree(folder / "whole", folder / name, symlinks=True)
    shutil.rmtree(CheckpointStore(folder / name).steps()[4])
    return folder / name


def saved_steps(folder):
    return sorted(CheckpointStore(folder).steps())


def test_finished_steps_are_replayed_unless_their_future_has_changed(folder, go, on_sampling):
    go("whole", LONG)
    calls, losses = on_sampling(), column(folder / "whole")

    as_if_killed(folder, "same")
    assert "Step 4 trains on its stored rollouts" in go("same", LONG)
    assert not calls and column(folder / "same") == losses

    damaged = as_if_killed(folder, "damaged") / "rollouts/step-3.jsonl"
    damaged.write_text(damaged.read_text().partition("\n")[2])
    assert "is damaged" in go("damaged", LONG)
    assert len(calls) == 2 and column(folder / "damaged") == losses

    as_if_killed(folder, "changed")
    assert "stored rollouts" not in go("changed", LONG, "optimizer.lr=0.1")
    assert len(calls) == 4 and stored(folder / "changed", 4) != stored(folder / "whole", 4)
    kept = folder / "changed/rollouts/set-aside-1/step-4.jsonl"
    assert kept.read_text() == (folder / "whole/rollouts/step-4.jsonl").read_text()


@pytest.mark.slow
def test_rollouts_of_another_way_are_not_replayed(folder, go):
    """Those after step 4 come from a change at that step, so a start from step 2 does not reach them."""
    go("whole", LONG, "checkpoint.keep=0")
    changed = f"{LONG} checkpoint.keep=0 train.steps=6 optimizer.lr=0.1"
    go("whole", changed)
    assert "stored rollouts" not in go("whole", changed, "checkpoint.resume_from=4")
    for step in (4, 6):
        shutil.rmtree(CheckpointStore(folder / "whole").steps()[step])
    assert "stored rollouts" not in go("whole", changed)


@pytest.mark.slow
@pytest.mark.ranks
def test_a_resume_on_another_layout_keeps_its_answers_and_its_reference(folder, go):
    keys = f"{LONG} engine=graph objective.kl_weight=0.5 train.epochs=9 checkpoint.per_epoch=0"
    go("whole", keys)
    go("parts", keys, "train.steps=2")
    on_ranks(2, in_turn, [(train, job_of(folder, "parts", keys, "launch.nproc_per_node=2", world_size=2))])
    assert len(stored(folder / "whole", 3)) == 2 * 4  # the rest of the epoch
    for step in (3, 4):
        whole, parts = (
            [x["completion_ids"] for x in stored(folder / run, step)] for run in ("whole", "parts")
        )
        assert whole == parts
    for name in ("loss", "kl", "grad_norm"):
        assert column(folder / "parts", name) == pytest.approx(
            column(folder / "whole", name), rel=1e-3, abs=1e-6
        )


@pytest.mark.slow
def test_a_signal_while_sampling_saves_the_finished_steps(folder, go, on_sampling):
    supervisor = Supervisor(io.StringIO())

    def signal_in_step_two(answers):
        if calls:
            raise Stopped(signal.SIGTERM)
        return answers

    calls = on_sampling(signal_in_step_two)
    with pytest.raises(Stopped):
        go("run", supervisor=supervisor)
    assert saved_steps(folder / "run") == [1]


@pytest.mark.slow
def test_a_reward_that_fails_costs_no_finished_step(folder, go):
    with pytest.raises(
        HyperlaunchError, match=r"prompts.jsonl:\d+: the reward .*fails_in_step_three.*no verdict"
    ):
        go("run", f"objective.rewards=[{REWARDS}.fails_in_step_three] train.steps=5")
    assert saved_steps(folder / "run") == [2]


@pytest.mark.slow
def test_an_evaluation_does_not_hide_a_reward_that_has_failed_a_step_ahead(folder, go):
    keys = f"objective.rewards=[{REWARDS}.fails_in_step_three] train.steps=5 generation.ahead=true"
    with serving(folder / "base") as server, pytest.raises(HyperlaunchError, match=r"raised .*no verdict"):
        go("run", keys, f"generation.server={server.url} data.eval_fraction=0.2 eval.every=2")
    assert saved_steps(folder / "run") == [2]


def test_the_gaps_limit_follows_the_answers_that_it_is_measured_on(folder, go, monkeypatch):
    """Late in a run, most groups are certain of one answer. The others round no worse for that."""
    spreads = []

    def certain_if_equal(task, rollouts):
        is_equal = {x.group: len({y.reward for y in rollouts if y.group == x.group}) == 1 for x in rollouts}
        assert set(is_equal.values()) == {False, True}
        spreads.append(statistics.pstdev(y for x in rollouts if not is_equal[x.group] for y in x.logprobs))
        return [replace(x, logprobs=[0.0] * len(x.logprobs)) if is_equal[x.group] else x for x in rollouts]

    monkeypatch.setattr("hyperlaunch.tasks.grpo.Grpo.shaped", certain_if_equal)
    monkeypatch.setattr("hyperlaunch.tasks.online_batches.check_gap", lambda *given: spreads.append(given[3]))
    go("run", "train.steps=1 objective.prompts_per_step=10")
    assert spreads[1] == pytest.approx(spreads[0])


def test_a_sampler_with_old_weights_stops_the_run_before_the_update(folder, go, monkeypatch):
    load = EmbeddedSampler.load_weights
    with monkeypatch.context() as patch:
        patch.setattr(EmbeddedSampler, "load_weights", lambda self, step: step or load(self, step))
        patch.setattr(EmbeddedSampler, "release", lambda self: None)
        with pytest.raises(HyperlaunchError, match=r"At step 2, the sampler's .* another model"):
            go("run", "lora.rank=2 precision=bf16 optimizer=adamw optimizer.lr=0.3 checkpoint.every=1")
    assert saved_steps(folder / "run") == [1] and len(rows(folder / "run")) == 1
    go("run", "lora.rank=2 precision=bf16 optimizer=adamw optimizer.lr=0.3 checkpoint.every=1")


@pytest.mark.slow
def test_a_server_samples_a_step_ahead_and_each_token_is_corrected(folder, go):
    keys = "generation.ahead=true generation.max_correction=1.2 train.steps=4 checkpoint.every=2"
    keys += " data.eval_fraction=0.2 eval.every=1"
    with serving(folder / "base") as server:
        keys += f" generation.server={server.url}"
        go("whole", keys)
        as_if_killed(folder, "again").joinpath("rollouts/step-4.jsonl").unlink()
        go("again", keys)
    for name in ("whole", "again"):
        assert [stored(folder / name, n)[0]["weights_of_step"] for n in (1, 2, 3, 4)] == [0, 0, 1, 2]
        assert_follows_the_formula(job_of(folder, name, keys))
    first, *later = column(folder / "whole", "sampler_gap")
    assert first < 1e-4 and min(later) > 1e-2


@pytest.mark.slow
def test_only_the_models_own_tokens_count(folder, go, on_sampling, monkeypatch):
    def with_an_environment(task, rollouts):
        """It has said every third token, and so sometimes the last."""
        return [
            replace(x, logprobs=[None if n % 3 == 1 else y for n, y in enumerate(x.logprobs)])
            for x in rollouts
        ]

    monkeypatch.setattr("hyperlaunch.tasks.grpo.Grpo.shaped", with_an_environment)
    go("run", "engine=graph")
    assert_follows_the_formula(job_of(folder, "run"))


@pytest.mark.slow
def test_the_held_out_reward_rises_and_ranks_the_checkpoints(folder, go):
    keys = "optimizer=adamw optimizer.lr=0.02 data.eval_path={folder}/prompts.jsonl checkpoint.keep_best=true"
    go("run", keys, "train.steps=0")
    go("run", keys, "train.steps=12 eval.every=6")
    first, _, last = rows(folder / "run", "eval")
    assert last["eval_reward"] > first["eval_reward"] + 0.1 and last["eval_loss"] == -last["eval_reward"]
    said = run_here(evaluate_run, job_of(folder, "run", keys, "engine=eager train.steps=12"))
    assert f"reward {last['eval_reward']:.4g}" in said


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("generation.max_tokens=48", "leaves a prompt no room in train.seq_len=48"),
        ("generation.temperature=0", "the same answer each time"),
        ("objective.group_size=1", "none to compare with"),
        ("objective.clip_high=0.28", "objective.clip_high has no effect with objective.updates_per_step=1"),
        ("objective.overlong_tokens=11", "is more than generation.max_tokens=10"),
        ("lora.rank=2 lora.dropout=0.1", "lora.dropout has no effect with objective=grpo"),
        ("inductor.mode=regional inductor.cuda_graphs=true", "a fixed number of micro-batches"),
        ("generation.ahead=true", "generation.ahead has no effect with generation.server=null"),
        ("objective=distill objective.teacher=a/b", "objective.prompts_per_step has no effect"),
    ],
)
def test_keys_that_cannot_work_are_refused(tmp_path, keys, message):
    with pytest.raises(InputError, match=message):
        check_shape(compose(overrides_of(tmp_path, "run", keys)))


@pytest.mark.parametrize(
    ("keys", "rate"),
    [
        ("objective=grpo model.pretrained=a/b", 1e-6),
        ("objective=grpo model.pretrained=a/b lora.rank=4", 1e-5),
        ("objective=grpo model.pretrained=a/b optimizer.lr=3e-4", 3e-4),
        ("objective=grpo", 3e-4),
    ],
)
def test_a_trained_policy_has_a_lower_default_rate(keys, rate):
    assert compose(keys.split()).optimizer.lr == rate
