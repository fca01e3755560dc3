"""A dry run of `make gpu-check`, so that no minute of a real card goes to a typo."""

import re
import sys
from unittest import mock

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.launch.start import launch
from hyperlaunch.verify import compare
from hyperlaunch.verify.tolerance import Distance
from tests.gpu.check import FIRST, OTHERS
from tests.gpu.layouts import ON_ONE_RANK
from tests.gpu.running import call, python

pytestmark = pytest.mark.rehearsal


def dry_run(part, folder, status, *overrides):
    """Each case's output, by name."""
    options = ["--report", folder / "report.md", "--patience", 10, "--parts", part]
    python("-m", "tests.gpu.check", *overrides, *options, status=status, gpus=1)
    report = (folder / "report.md").read_text()
    assert "OUT OF TIME" not in report
    return dict(re.findall(r"^### (.*)\n\n((?:    .*\n)*)", report, re.MULTILINE))


@pytest.mark.parametrize(("part", "layouts"), [(1, FIRST), (2, OTHERS)], ids=["1", "2"])
def test_each_layout_gets_as_far_as_its_comparison_which_zeros_fail(part, layouts, tmp_path):
    outputs = dry_run(part, tmp_path, 1)
    for name in layouts:
        assert "differs from one plain process" in outputs[name] and "Traceback" not in outputs[name], (
            outputs[name]
        )
    if part == 2:
        assert "GiB on a rank" in outputs["communicators"]
    else:
        errors = set(
            re.findall(r"^    E +([\w.]*(?:Error|Exception))\b", outputs["pytest -m gpu"], re.MULTILINE)
        )
        assert "passed" in outputs["pytest -m gpu"].splitlines()[-1]
        # Zeros fail a comparison, or count no token. Anything else would be a fault on a real card too.
        assert errors <= {"AssertionError", "hyperlaunch.errors.InputError"}, outputs["pytest -m gpu"]


def verify_blindly(job, world, supervisor):
    with mock.patch.object(Distance, "is_off", False):
        compare.verify(job, world, supervisor)


def launch_blindly(*overrides):
    sys.exit(launch(Job(compose(overrides)), f"{__name__}:verify_blindly", own_folder=False))


@pytest.mark.parametrize("name", ["packed", "replayed", "experts"])
def test_the_half_of_verify_in_bf16_runs_too(name):
    """Zeros end a real comparison in fp32."""
    said = call(launch_blindly, *ON_ONE_RANK[name].overrides, gpus=1)
    assert "In bf16" in said and "computes what one process would" in said


def test_the_8b_is_timed_beside_fsdp2_and_its_plan(tmp_path):
    output = dry_run(3, tmp_path, 0, "model.num_layers=2")["llama8b"]
    assert all(f"| {row} |" in output for row in ("FSDP2, compiled", "hyperlaunch", "plan"))
    assert "Self CPU" in output
