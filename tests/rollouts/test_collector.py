import json
import random
import signal
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier
from types import SimpleNamespace

import pytest

from hyperlaunch.errors import HyperlaunchError
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.rollouts.rollout import Rollout
from hyperlaunch.rollouts.store import RolloutStore
from tests.data.making import write_records
from tests.rollouts.making import Scripted, collecting, load, make_job, write_module

DISTILL = {"kind": "distill", "teacher": "teacher", "on_policy": True}
RECORDS = [{"prompt": f"{n}+1="} for n in range(10)]


def draw(request, number):
    return random.Random(request.seed + number).randbytes(4)


def on_threads(size, job, sampling_ranks, say, *arguments):
    """What `collect` gives or raises on each rank."""
    barrier, sent = Barrier(size, timeout=60), [None] * size

    def be_rank(rank):
        def gather(value):
            sent[rank] = json.dumps(value)
            barrier.wait()
            return [json.loads(each) for each in sent]

        world = SimpleNamespace(rank=rank, device="cpu", gather=gather)
        with collecting(job, Scripted(say, sampling_ranks), world) as collector:
            return collector.collect(*arguments)

    load(job)
    with ThreadPoolExecutor(size) as threads:
        return [
            each.exception() or each.result() for each in [threads.submit(be_rank, n) for n in range(size)]
        ]


@pytest.mark.ranks
def test_every_layout_gives_the_same_rollouts_and_scores_each_once(tmp_path):
    source = f"""
        import random
        def noise(prompts):
            with open({str(tmp_path / "calls")!r}, "a") as file:
                file.write(prompts[0][0])
            return [random.random() for _ in prompts]
    """
    rewards = (f"{write_module(tmp_path, source)}.noise",)
    job = make_job(write_records(tmp_path / "p.jsonl", RECORDS), objective={"rewards": rewards})
    (alone,) = on_threads(1, job, [0], draw, 3, [7, 2, 7], 2)
    assert [(x.group, x.record) for x in alone[::2]] == [(0, 7), (1, 2), (2, 7)]
    assert len({tuple(x.completion_ids) for x in alone}) == len({x.reward for x in alone}) == 6
    assert on_threads(3, job, [0, 2], draw, 3, [7, 2, 7], 2) == [alone] * 3
    assert sorted((tmp_path / "calls").read_text()) == sorted("727" * 2)


def test_seeds_follow_the_run_and_the_step_but_not_in_an_evaluation(tmp_path):
    file, sampler = write_records(tmp_path / "p.jsonl", RECORDS), Scripted(draw)
    for seed in (0, 1):
        with collecting(make_job(file, objective=DISTILL, seed=seed, eval_path=[file]), sampler) as collector:
            for step in (1, 2):
                (trained, _) = collector.collect(step, [0], step - 1)
                (held_out,) = collector.collect(step, [0], step, True, num_answers=1, temperature=0)
    assert len({x.seed for x in sampler.requests[::2]}) == 4
    assert [(x.seed, x.temperature) for x in sampler.requests[1:4:2]] == [(sampler.requests[1].seed, 0)] * 2
    assert (trained.reward, trained.rewards, trained.weights_of_step, held_out.weights_of_step) == (
        0,
        {},
        1,
        2,
    )


@pytest.mark.parametrize(
    ("error", "on_others"),
    [
        (HyperlaunchError("No server."), HyperlaunchError),
        (Stopped(signal.SIGTERM), Stopped),
        (KeyError(), ConnectionError),
    ],
)
def test_an_error_on_one_rank_ends_all(tmp_path, error, on_others):
    def say(request, number):
        if bytes(request.prompt_ids) == b"1+1=":
            raise error
        return b"a"

    job = make_job(write_records(tmp_path / "p.jsonl", RECORDS), objective=DISTILL)
    results = on_threads(3, job, [0, 1, 2], say, 1, [0, 1], 0)
    assert [type(each) for each in results] == [on_others, type(error), on_others]


ROLLOUTS = [
    Rollout(0, 4, [1], [2, n], [-0.1, None], False, 6, "\u2028é", "\n\x1b", 1 / 3, {"f": None})
    for n in range(3)
]


def test_the_store_gives_back_what_it_got(tmp_path):
    store = RolloutStore(tmp_path)
    assert store.read(7) is None
    for step in (7, 12):
        store.write(step, ROLLOUTS)
    store.write(12, ROLLOUTS[:1], held_out=True)
    assert (store.read(7), store.read(12, held_out=True), store.steps()) == (ROLLOUTS, ROLLOUTS[:1], [7, 12])
    store.remove_after(7)
    (file,) = (tmp_path / "rollouts").iterdir()
    rows = [json.loads(line) for line in file.read_text().splitlines()]
    assert (file.name, [row["completion_ids"] for row in rows]) == ("step-7.jsonl", [[2, 0], [2, 1], [2, 2]])


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"",
        lambda content: content[:-20],
        lambda content: b"".join(content.splitlines(keepends=True)[:2]),
        lambda content: content.replace(b"[2, 1]", b"[2, 9]"),
        lambda content: b"[]\n" + content,
        lambda content: b"\xff" * len(content),
    ],
)
def test_a_damaged_file_is_noticed(tmp_path, caplog, damage):
    file = RolloutStore(tmp_path).write(1, ROLLOUTS)
    file.write_bytes(damage(file.read_bytes()))
    assert RolloutStore(tmp_path).read(1) is None
    assert "step-1.jsonl is damaged" in caplog.text
