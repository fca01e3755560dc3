"""Who is blamed, from the ranks' states alone."""

import signal

import pytest

from hyperlaunch.launch.ranks.round_result import SETTLE_S, RankState, RoundResult, describe_exit, judge

TIMEOUT_S = 10


def result_of(*states, quietest_node=(0.0, "")):
    return judge([RankState(rank, **state) for rank, state in enumerate(states)], TIMEOUT_S, quietest_node)


def ended(end, ended_s=0.0, status=1, message=None):
    return {"end": end, "ended_s": ended_s, "status": status, "message": message or end}


WAITING = {"idle_s": 11, "waiting": True, "where": "all_gather"}


@pytest.mark.parametrize("cause", ["died", "crashed", "refused"])
def test_an_echo_is_not_blamed_though_it_comes_first(cause):
    assert result_of(ended("cut_off", ended_s=2), {}) is None
    result = result_of(ended("cut_off", ended_s=2), ended(cause))
    assert result.message.startswith("Rank 1") and result.again == (cause != "refused")


def test_the_earliest_cause_wins_and_a_death_counts_as_earlier_than_it_was_seen():
    assert result_of(ended("crashed", 0.1), ended("crashed", 0.2)).message.startswith("Rank 1")
    assert result_of(ended("crashed", 0.2), ended("died", 0)).message.startswith("Rank 1")
    assert result_of(ended("crashed", 2), ended("died", 0)).message.startswith("Rank 0")


def test_a_failure_does_not_wait_for_ranks_that_hang():
    assert result_of(ended("crashed", SETTLE_S), {"waiting": True}).message.startswith("Rank 0")


def test_a_lost_connection_is_put_down_to_a_node_that_went_quiet():
    result = result_of(ended("cut_off", SETTLE_S), {}, quietest_node=(SETTLE_S, "node1"))
    assert result == RoundResult(1, "The node node1 stopped answering.", again=True)


def test_a_refusal_by_all_ranks_names_none():
    refusal = ended("refused", status=2, message="The loss is not finite.")
    assert result_of(refusal, refusal) == RoundResult(2, "The loss is not finite.")


def test_ranks_may_wait_for_one_that_works():
    assert result_of(WAITING, {"idle_s": 0}) is None


def test_the_silent_rank_is_the_one_in_no_collective():
    result = result_of(WAITING, {"idle_s": 10.5, "where": "data.py:7"}, WAITING)
    assert result.message.startswith("Rank 1 has been silent for 10 s") and "data.py:7" in result.message


def test_a_frozen_rank_is_named_wherever_it_stood_and_whatever_the_others_do():
    assert result_of(WAITING, WAITING | {"unheard_s": 9}).message.startswith("Rank 1")
    assert result_of({"idle_s": 0}, {"idle_s": 0, "unheard_s": 11}).message.startswith("Rank 1")


def test_among_ranks_that_wait_for_their_gpus_the_odd_one_is_named():
    on_gpu = {"idle_s": 12, "where": "loss.item()"}
    assert result_of(on_gpu, on_gpu, {"idle_s": 11, "where": "data.py:7"}).message.startswith("Rank 2")


def test_nobody_is_blamed_for_a_deadlock():
    assert result_of(WAITING, WAITING).message.startswith("Every rank has waited")


def test_a_stop_waits_for_the_save_unless_there_is_nothing_to_save():
    may_be_killed, saved = {"may_be_killed": True, "status": 130}, ended("stopped", status=130)
    assert result_of(may_be_killed, {}) is None and result_of(saved, {}) is None
    assert (
        result_of(may_be_killed, may_be_killed)
        == result_of(saved, saved)
        == RoundResult(130, "Stopped by SIGINT.")
    )


def test_exits_are_explained():
    assert "out of memory" in describe_exit(-signal.SIGKILL)
    assert "SIGSEGV" in describe_exit(-signal.SIGSEGV)
    assert "status 0" in describe_exit(0)


@pytest.mark.parametrize("end", ["done", "stopped"])
def test_ranks_that_waited_for_a_slow_one_get_time_to_end_after_it(end):
    assert result_of(WAITING, ended(end, 0.1, status=0)) is None
    assert result_of(WAITING, ended(end, TIMEOUT_S + 1, status=0)).again
