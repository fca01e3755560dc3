"""The thread that tells the launcher where a rank is."""

import threading
import weakref
from types import SimpleNamespace

import torch

from hyperlaunch.launch.rank import Reporter
from hyperlaunch.launch.ranks.diagnosis import WAITING_PACKAGES
from hyperlaunch.launch.ranks.supervisor import Supervisor


def test_a_report_under_way_keeps_no_tensor_of_the_main_thread_alive():
    reports, is_sending, may_finish = [], threading.Event(), threading.Event()

    def send(report):
        reports.append(report)
        is_sending.set()
        may_finish.wait(60)

    reporting = threading.Thread(target=Reporter(SimpleNamespace(send=send), Supervisor())._report)

    def compute():
        temporary = torch.zeros(1)
        reporting.start()
        assert is_sending.wait(60)
        return weakref.ref(temporary)

    is_freed = compute()() is None
    may_finish.set()
    reporting.join()
    assert is_freed
    assert reports[0]["where"].endswith(" in compute")


def test_the_packages_in_which_a_rank_waits_exist():
    """If one of them moved, the ranks that wait would be blamed for the one that hangs."""
    assert WAITING_PACKAGES and all((folder / "__init__.py").is_file() for folder in WAITING_PACKAGES)
