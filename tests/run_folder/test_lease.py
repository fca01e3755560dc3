import json
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from hyperlaunch.errors import InputError
from hyperlaunch.machine.urls import Url
from hyperlaunch.run_folder import lease
from hyperlaunch.run_folder.lease import Lease, LeaseLost, seems_leased

pytestmark = pytest.mark.long


@pytest.fixture
def leases(bucket, monkeypatch):
    monkeypatch.setattr(lease, "_RENEW_S", 0.1)
    monkeypatch.setattr(lease, "_LOOK_EVERY_S", 0.05)
    made = [Lease(Url(f"{bucket.url}/run")) for _ in range(4)]
    yield made
    bucket.before = lambda method, key: None
    for each in made:
        each.release()


def leave_behind(bucket, **holder):
    bucket.put("run/.lease/7", json.dumps({"token": "earlier", "host": "far", "pid": 1} | holder).encode())


def test_of_launches_that_start_together_one_goes_on(bucket, leases):
    def take(each):
        try:
            each.take()
        except InputError as error:
            assert "is in use by another launch (process" in str(error)
            return None
        return each

    with ThreadPoolExecutor(4) as pool:
        (winner,) = filter(None, pool.map(take, leases))
    assert seems_leased(winner.fenced)
    winner.release()
    assert not bucket.keys() and not seems_leased(winner.fenced)


@pytest.mark.parametrize("their_clock", [0, 1e12])
def test_a_silent_holder_is_waited_out_whatever_its_clock(bucket, leases, monkeypatch, caplog, their_clock):
    monkeypatch.setattr(lease, "_ABANDONED_S", 0.2)
    leave_behind(bucket, renewed_at=their_clock)
    leases[0].take()
    assert "is leased to process 1 on far" in caplog.text and bucket.keys() == ["run/.lease/8"]


def test_a_holder_that_has_died_here_is_not_waited_for(bucket, leases, caplog):
    with subprocess.Popen(["true"]) as process:
        process.wait()
    leave_behind(bucket, pid=process.pid, machine=lease._machine())
    leases[0].take()
    assert not caplog.text


def test_a_write_that_an_outage_has_held_up_is_not_made_after_a_takeover(bucket, leases):
    def fail_and_take_over(method, key):
        if key.endswith("metrics.jsonl") and method == "PUT":
            leave_behind(bucket)
            return 503

    leases[0].take()
    bucket.before = fail_and_take_over
    with pytest.raises(LeaseLost, match=r"Another launch \(process 1 on far\) has taken it"):
        (leases[0].fenced / "metrics.jsonl").write(b"stale")
    with pytest.raises(LeaseLost):
        leases[0].fenced.remove([".lease/7"])
    leases[0].release()
    assert "run/.lease/7" in bucket.keys("run/") and not bucket.keys("run/metrics")
