"""The manual's quick commands and examples run, and its links lead somewhere."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / name for name in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md")]
PAGES += sorted((ROOT / "docs").glob("*.md"))


def run_block(page, beginning, folder):
    """Run the page's shell blocks that begin so, in one shell, as a reader in a checkout would."""
    blocks = re.findall(r"```sh\n(.*?)```", (ROOT / page).read_text(), re.S)
    block = "".join(block for block in blocks if block.startswith(beginning))
    assert block
    (folder / "examples").symlink_to(ROOT / "examples")
    env = os.environ | {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "",
    }
    env |= {"GLOO_SOCKET_IFNAME": "lo"}
    done = subprocess.run(["bash", "-ec", block], cwd=folder, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout + done.stderr


@pytest.mark.ranks
@pytest.mark.slow
def test_the_readmes_tour(tmp_path):
    said = run_block("README.md", "hyperlaunch init", tmp_path)
    steps = [
        json.loads(line)["step"] for line in (tmp_path / "runs/mine/metrics.jsonl").read_text().splitlines()
    ]
    assert steps == list(range(1, 11))
    assert "computes what one process would" in said
    assert "8,030,261,248" in said
    assert (tmp_path / "my-model/model.safetensors").exists()


@pytest.mark.ranks
@pytest.mark.slow
def test_the_tutorial(tmp_path):
    said = run_block("docs/tutorial.md", "", tmp_path)
    rows = (tmp_path / "runs/first/metrics.jsonl").read_text().splitlines()
    losses = [json.loads(row)["loss"] for row in rows]
    assert len(losses) == 20
    assert losses[19] < losses[9] < losses[0]
    assert re.search(r"```text\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.S)[1] in said
    assert "computes what one process would" in said
    assert (tmp_path / "my-model/model.safetensors").exists()


@pytest.mark.ranks
@pytest.mark.slow
def test_the_own_loop_learns(tmp_path):
    losses = [
        float(loss)
        for loss in re.findall(r"loss ([\d.]+)", run_block("docs/python.md", "torchrun", tmp_path))
    ]
    assert len(losses) == 3
    assert losses[-1] < 0.5 * losses[0]


@pytest.mark.ranks
def test_the_own_pass_runs_in_its_place(tmp_path):
    run_block("docs/passes.md", "hyperlaunch plan", tmp_path)
    files = sorted((tmp_path / "graphs").iterdir())
    names = [file.stem.partition("_")[2] for file in files]
    place = names.index("clamp_gradients")
    assert names[place - 1] == "fsdp"
    assert [files[i].read_text().count("-0.01, 0.01") for i in (place - 1, place)] == [0, 39]


def links_of(page):
    """The file and the anchor of each link within the project."""
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    return [((page.parent / file).resolve() if file else page, anchor) for file, anchor in links]


def anchors_of(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.S)
    headings = re.findall(r"^#+ (.*)", prose, re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    links = links_of(page)
    assert [file for file, _ in links if not file.exists()] == []
    assert [(file.name, anchor) for file, anchor in links if anchor and anchor not in anchors_of(file)] == []


def test_the_readme_leads_to_every_page():
    readme, *others = PAGES
    assert {page.resolve() for page in others} <= {file for file, _ in links_of(readme)}


def test_only_the_changelog_speaks_of_releases():
    speaking = [page.name for page in PAGES if re.search(r"[Rr]elease \d+\.\d+\.\d+", page.read_text())]
    assert set(speaking) <= {"CHANGELOG.md"}


def test_the_readme_shows_the_example_recipe_as_it_is():
    assert (ROOT / "examples/adapter.yaml").read_text() in (ROOT / "README.md").read_text()
