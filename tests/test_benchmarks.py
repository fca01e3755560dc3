"""The benchmarks are listed, and depend on the tests' code and never the other way."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parent.parent


def benchmarks(*arguments):
    command = [sys.executable, "-m", "benchmarks", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_each_benchmark_is_listed_with_a_line():
    files = [file for file in ROOT.glob("benchmarks/*/*.py") if file.parent.name != "harness"]
    listed = re.findall(r"^  (\w+) +\S.*\.$", benchmarks().stdout, re.MULTILINE)
    assert "speed" in listed
    assert sorted(listed) == sorted(file.stem for file in files)


def test_a_benchmark_gets_its_arguments():
    done = benchmarks("lora", "--help")
    assert done.returncode == 0 and "--rounds" in done.stdout


def test_an_unknown_name_is_refused():
    done = benchmarks("sped")
    assert done.returncode == 1 and "no benchmark sped" in done.stderr and "speed" in done.stderr


def test_no_test_imports_a_benchmark():
    importing = re.compile(r"^\s*(from|import) benchmarks\b", re.MULTILINE)
    assert [file for file in ROOT.glob("tests/**/*.py") if importing.search(file.read_text())] == []
