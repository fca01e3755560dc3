"""Only the nodes of a launch reach its stores, and nothing that a stranger wrote is unpickled."""

import os
import pickle
import socket
import stat
from base64 import b64encode
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path

import pytest
from torch.distributed import TCPStore
from torch.distributed.elastic.rendezvous import RendezvousStateError

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.errors import InputError
from hyperlaunch.launch.cluster.endpoint import Endpoint
from hyperlaunch.launch.cluster.gate import Gate, Tunnel, shared_secret
from hyperlaunch.launch.cluster.rendezvous import Rendezvous
from hyperlaunch.launch.cluster.round_store import RoundStore
from hyperlaunch.launch.cluster.secret import VARIABLE, NotAMember, Secret, secret_folder
from hyperlaunch.launch.network import LOOPBACK, listen
from hyperlaunch.launch.nodes import serve_store
from tests.launch.launchers import Launcher, free_port, job_command, take_note

OURS, THEIRS = Secret(b"12345678", b"ours"), Secret(b"12345678", b"theirs")


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.fixture
def node(monkeypatch):
    """Connects to one endpoint. The first node hosts it."""
    monkeypatch.delenv(VARIABLE, raising=False)
    launch = compose([f"launch.rdzv_endpoint={LOOPBACK}:{free_port()}", "launch.timeout_s=1"]).launch
    with ExitStack() as stack:

        def connect(folder):
            endpoint = stack.enter_context(closing(Endpoint(launch)))
            endpoint.connect({}, folder)
            return endpoint

        yield connect


def test_a_node_that_shares_the_folder_joins_and_another_does_not(node, tmp_path):
    host, guest = node(tmp_path / "run"), node(tmp_path / "run")
    guest.store.set("from", "the guest")
    assert host.is_here and not guest.is_here and host.store.get("from") == b"the guest"
    with pytest.raises(InputError, match=f"cannot show that it belongs.*other.*{VARIABLE}"):
        node(tmp_path / "other")
    (file,) = (tmp_path / "run").iterdir()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    host.close()
    assert not file.exists()


def test_a_given_secret_needs_no_folder_and_must_be_the_same(node, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, "a" * 16)
    assert node(tmp_path / "one").secret == node(tmp_path / "two").secret
    assert not list(tmp_path.iterdir())
    monkeypatch.setenv(VARIABLE, "b" * 16)
    with pytest.raises(InputError, match=f"another {VARIABLE}"):
        node(tmp_path / "one")
    monkeypatch.setenv(VARIABLE, "short")
    with pytest.raises(InputError, match="16 characters or more"):
        node(tmp_path / "one")


def test_nodes_without_a_named_run_folder_look_in_one_place():
    for has_run_folder in (True, False):
        assert secret_folder(Job(compose([])), has_run_folder) == secret_folder(
            Job(compose([])), has_run_folder
        )
    assert secret_folder(Job(compose(["run.dir=/shared/a"])), True) == Path("/shared/a")


def test_a_gate_passes_on_nothing_from_a_stranger():
    with listen(LOOPBACK) as store, closing(Gate(listen(LOOPBACK), store.getsockname()[1], OURS)) as gate:
        with socket.create_connection((LOOPBACK, gate.port), 60) as stranger:
            stranger.sendall(b"x" * 48)
            while stranger.recv(1024):  # until the gate hangs up
                pass
        with pytest.raises(NotAMember):
            shared_secret(socket.create_connection((LOOPBACK, gate.port)), lambda _: THEIRS, 60)
        store.setblocking(False)
        with pytest.raises(BlockingIOError):
            store.accept()


def test_a_node_does_not_trust_a_gate_that_lacks_the_secret(monkeypatch):
    has_signed = Secret.has_signed
    monkeypatch.setattr(Secret, "has_signed", lambda self, *args: self == THEIRS or has_signed(self, *args))
    with closing(Gate(listen(LOOPBACK), free_port(), THEIRS)) as lets_anyone_in, pytest.raises(NotAMember):
        shared_secret(socket.create_connection((LOOPBACK, lets_anyone_in.port)), lambda _: OURS, 60)


def test_large_values_pass_whole():
    server, value = serve_store(60), os.urandom(3 << 20)
    with (
        closing(Gate(listen(LOOPBACK), server.port, OURS)) as gate,
        closing(Tunnel(LOOPBACK, gate.port, OURS)) as tunnel,
    ):
        client = TCPStore(LOOPBACK, tunnel.port, timeout=timedelta(seconds=60))
        client.set("key", value)
        assert client.get("key") == server.get("key") == value


def test_a_pickle_that_reaches_the_store_all_the_same_is_not_loaded(node, tmp_path):
    host = node(tmp_path)
    store, payload = RoundStore(host), pickle.dumps(Marker(tmp_path / "marker"))
    for state in (payload, THEIRS.sign(store.key("rendezvous"), payload) + payload):
        host.store.set(f"torch.rendezvous.{store.key('rendezvous')}", b64encode(state).decode())
        with pytest.raises(RendezvousStateError, match="signed"):
            Rendezvous(host, store, [1], 5).handler.next_rendezvous()
    assert not (tmp_path / "marker").exists()


@pytest.mark.ranks
def test_a_stranger_takes_no_place_in_a_run(tmp_path):
    keys = ("launch.nnodes=2", "launch.nproc_per_node=1", f"launch.rdzv_endpoint={LOOPBACK}:{free_port()}")
    command = job_command("count", *keys, f"run.dir={tmp_path}")
    with Launcher(command) as host:
        host.until(lambda: "Meeting" in host.output)
        with Launcher(command, **{VARIABLE: "x" * 16}) as stranger:
            assert stranger.wait() == 2 and "Traceback" not in stranger.output
        with Launcher(command) as guest:
            assert len(host.until(lambda: take_note(tmp_path))) == 2
            (tmp_path / "enough").touch()
            assert host.wait() == guest.wait() == 0
        assert f"Refused a connection from {LOOPBACK}" in host.output and "Restarting" not in host.output
    assert not list(tmp_path.glob(".secret*"))
