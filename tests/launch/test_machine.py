"""The launch keys, and the choice of devices, ranks and cores."""

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.stored import load_run, save_run
from hyperlaunch.errors import InputError
from hyperlaunch.launch import machine


def choose_ranks(overrides):
    run = compose(overrides)
    return machine.choose_ranks(run.launch, run.pass_config)


@pytest.mark.parametrize(
    ("num_gpus", "overrides", "expected"),
    [
        (0, [], ("cpu", 1)),
        (0, ["pp.stages=2", "tp.size=2"], ("cpu", 4)),
        (0, ["pp.stages=2", "tp.size=2", "launch.nnodes=2"], ("cpu", 2)),
        (8, [], ("cuda", 8)),
        (8, ["launch.nproc_per_node=2"], ("cuda", 2)),
        (8, ["launch.device=cpu"], ("cpu", 1)),
        (0, ["launch.device=cuda"], "torch sees no GPU"),
        (1, ["launch.nproc_per_node=2"], "Use launch.nproc_per_node=1, or launch.device=cpu"),
    ],
)
def test_choose_ranks(monkeypatch, num_gpus, overrides, expected):
    monkeypatch.setattr(machine, "count_gpus", lambda: num_gpus)
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            choose_ranks(overrides)
    else:
        assert choose_ranks(overrides) == expected


@pytest.mark.parametrize(("device", "count"), [("auto", 1), ("cpu", 0)])
def test_a_driver_without_a_gpu_is_reported_once(monkeypatch, capsys, device, count):
    monkeypatch.setattr(machine, "count_gpus", lambda: 0)
    monkeypatch.setattr(machine, "has_gpu_driver", lambda: True)
    machine._warn_of_unused_driver.cache_clear()
    overrides = [f"launch.device={device}"]
    assert choose_ranks(overrides) == choose_ranks(overrides) == ("cpu", 1)
    assert capsys.readouterr().err.count("Using the CPU: there is a GPU driver, but") == count


def test_a_containers_quota_limits_the_cores(tmp_path):
    quota = tmp_path / "cpu.max"
    quota.write_text("50000 100000\n")
    assert machine.count_cores(quota) == 1
    quota.write_text("max 100000\n")
    assert machine.count_cores(quota) == machine.count_cores(tmp_path / "none")


def test_a_range_of_nodes_is_no_number_in_base_60(tmp_path):
    recipe = tmp_path / "range.yaml"
    recipe.write_text("launch:\n  nnodes: 1:4\n")
    run = compose([f"+recipe={recipe}"])
    save_run(run, tmp_path / "config.yaml")
    assert run.launch.node_counts == load_run(tmp_path).launch.node_counts == range(1, 5)


@pytest.mark.parametrize(
    ("text", "expected"),
    [("node0", ("node0", 29400)), ("10.0.0.1:99", ("10.0.0.1", 99)), ("[fd00::1]:99", ("fd00::1", 99))],
)
def test_endpoints(text, expected):
    assert compose([f"launch.rdzv_endpoint={text}"]).launch.endpoint == expected


@pytest.mark.parametrize(
    "bad",
    [
        *("nnodes=0", "nnodes=4:1", "nnodes=two", "nnodes=1:2:3", "timeout_s=0", "timeout_s=inf"),
        *("rdzv_endpoint=a:0", "rdzv_endpoint=a:70000", "rdzv_endpoint=tcp://a:1", "rdzv_endpoint=a..b"),
    ],
)
def test_bad_keys_are_refused_by_name(bad):
    with pytest.raises(InputError, match=f"launch.{bad.partition('=')[0]}"):
        compose([f"launch.{bad}"])
