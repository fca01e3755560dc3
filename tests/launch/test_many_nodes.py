"""Two nodes in network namespaces of their own, joined by a veth pair."""

import re
import time
from contextlib import ExitStack

import pytest

from tests.launch.launchers import (
    Launcher,
    all_gone,
    eventually,
    job_command,
    losses,
    take_note,
    train_command,
)
from tests.launch.namespaces import linked_hosts, why_unavailable

pytestmark = pytest.mark.ranks


@pytest.fixture
def hosts():
    if reason := why_unavailable():
        pytest.skip(reason)
    with linked_hosts() as pair:
        yield pair


@pytest.fixture
def start(hosts, tmp_path):
    """Starts a node whose endpoint is the second host, which so gets rank 0."""
    with ExitStack() as stack:

        def start(index, command, *overrides, **environment):
            keys = [f"run.dir={tmp_path}", "launch.nnodes=2", "launch.nproc_per_node=1"]
            keys += [f"launch.rdzv_endpoint={hosts[1].address}", *overrides]
            node = Launcher(hosts[index].wrap(command + keys), OMP_NUM_THREADS="1", **environment)
            return stack.enter_context(node)

        yield start


def test_two_nodes_give_the_losses_of_one_though_one_is_killed(start, tmp_path):
    command = train_command("train.steps=100", "checkpoint.every=10")
    with Launcher([*command, f"run.dir={tmp_path}/one"], OMP_NUM_THREADS="1") as one:
        assert one.wait() == 0
    folder = tmp_path / "two"
    first, second = (start(index, command, f"run.dir={folder}") for index in (0, 1))
    first.until(lambda: len(losses(folder)) >= 15)
    first.process.kill()
    second.until(lambda: "Restarting" in second.output)
    first = start(0, command, f"run.dir={folder}")
    assert first.wait() == second.wait() == 0
    assert re.search(r"The node .*10\.77\.0\.1.* stopped answering", second.output)
    assert "Traceback" not in first.output + second.output
    assert [step for step, _ in losses(folder)] == list(range(1, 101))
    assert dict(losses(folder)) == pytest.approx(dict(losses(tmp_path / "one")), rel=1e-5)


@pytest.mark.slow
def test_a_range_goes_on_as_nodes_join_leave_and_die(start, tmp_path):
    def node(index):
        return start(index, job_command("count"), "launch.nnodes=1:2", "launch.timeout_s=12")

    def next_round():
        facts = host.until(lambda: take_note(tmp_path))
        return len(facts), facts[0]["first"]

    host = node(1)
    assert next_round() == (1, 0)
    guest = node(0)
    size, joined_at = next_round()
    assert size == 2 and joined_at > 0
    guest.process.terminate()
    assert guest.wait() == 143
    size, left_at = next_round()
    assert size == 1 and left_at > joined_at
    (tmp_path / "enough").touch()
    assert host.wait() == 0
    assert "Restarting" not in host.output


@pytest.mark.slow
def test_a_range_goes_on_without_a_node_that_was_killed(start, tmp_path):
    keys = ("launch.nnodes=1:2", "launch.timeout_s=40")
    guest, host = (start(index, job_command("count"), *keys) for index in (0, 1))
    assert len(host.until(lambda: take_note(tmp_path))) == 2
    guest.process.kill()
    assert len(host.until(lambda: take_note(tmp_path))) == 1


@pytest.mark.fresh
@pytest.mark.slow
def test_the_endpoints_node_may_die_too_and_a_signal_to_one_node_stops_all(start, tmp_path):
    guest, host = (start(index, job_command("count")) for index in (0, 1))
    facts = host.until(lambda: take_note(tmp_path))
    listening = {address for rank in facts for address in rank["listening"]}
    assert listening == {"127.0.0.1", "10.77.0.1", "10.77.0.2"}
    host.process.kill()
    eventually(lambda: all_gone(facts))
    host = start(1, job_command("count"))
    host.until(lambda: take_note(tmp_path))
    assert "The node at 10.77.0.2 stopped answering" in guest.output
    assert "Traceback" not in guest.output and "c10d" not in guest.output
    guest.process.terminate()
    assert guest.wait() == host.wait() == 143
    assert (tmp_path / "saved").exists()


@pytest.mark.slow
def test_every_node_names_the_same_cause(start):
    keys = ("launch.timeout_s=10", "launch.max_restarts=2")
    nodes = [start(index, job_command("faults"), *keys, FAULTS="kill hang raise") for index in (0, 1)]
    for node in nodes:
        assert node.wait() == 1
        causes = re.findall(r"^Rank (\d) (was killed|has been silent|failed)", node.output, re.MULTILINE)
        assert causes == [("1", "was killed"), ("1", "has been silent"), ("1", "failed")]


@pytest.mark.slow
def test_a_pulled_cable_ends_in_a_message_on_both_sides(start, hosts, tmp_path):
    guest, host = (start(index, job_command("count"), "launch.timeout_s=10") for index in (0, 1))
    facts = host.until(lambda: take_note(tmp_path))
    hosts[0].set_link(up=False)
    assert guest.wait() == host.wait() == 1
    assert "No launcher answered" in guest.output and "Only 1 of 2 nodes" in host.output
    eventually(lambda: all_gone(facts))


@pytest.mark.slow
def test_a_node_that_prepares_slowly_is_not_missing_and_a_third_is_refused(start, tmp_path):
    host = start(1, job_command("count"), "launch.timeout_s=8")
    guest = start(0, job_command("count"), "launch.timeout_s=8", PREPARE_S="14")
    host.until(lambda: take_note(tmp_path))
    extra = start(0, job_command("count"), "launch.timeout_s=8")
    assert extra.wait() == 2 and "all its 2 nodes already" in extra.output
    (tmp_path / "enough").touch()
    assert guest.wait() == host.wait() == 0
    assert "still preparing" in host.output and "Restarting" not in host.output


@pytest.mark.slow
def test_a_node_killed_while_the_nodes_meet_can_come_back(start, tmp_path):
    host = start(1, job_command("count"), "launch.timeout_s=15", PREPARE_S="10")
    guest = start(0, job_command("count"), "launch.timeout_s=15")
    guest.until(lambda: "Meeting" in guest.output)
    time.sleep(1)
    guest.process.kill()
    host.until(lambda: "Meeting" in host.output)
    start(0, job_command("count"), "launch.timeout_s=15")
    assert len(host.until(lambda: take_note(tmp_path))) == 2


def test_a_wrong_endpoint_and_a_missing_node_are_named(start):
    command = job_command("count", "launch.timeout_s=2")
    lost = start(0, command, "launch.rdzv_endpoint=10.77.0.2:29555")
    alone = start(1, command)
    assert lost.wait() == alone.wait() == 1
    assert (
        "launch.rdzv_endpoint=10.77.0.2:29555 within 2 s (launch.timeout_s): nothing listens" in lost.output
    )
    assert re.search(r"Only 1 of 2 nodes came to 10\.77\.0\.2 within 2 s .*\(10\.77\.0\.2\)", alone.output)
    assert "Traceback" not in lost.output + alone.output


@pytest.mark.parametrize("key", ["optimizer.lr", pytest.param("launch.max_restarts", marks=pytest.mark.slow)])
def test_differing_configs_are_named_on_both_nodes(start, key):
    nodes = [start(index, train_command(f"{key}={index + 1}")) for index in (0, 1)]
    for node in nodes:
        assert node.wait() == 2
        assert node.output.count(f"The nodes differ. {key} is") == 1
        assert "Traceback" not in node.output
