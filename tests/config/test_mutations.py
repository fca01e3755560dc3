"""Whatever is thrown at the config layer gives a config or one clear line, never a traceback."""

import json
import random
from collections import Counter

import pytest

from hyperlaunch.config.compose import compose
from hyperlaunch.config.places import recipe_files
from hyperlaunch.config.schema.table import GROUPS, KEYS, SECTIONS
from hyperlaunch.config.stored import from_plain, load_run, save_run, to_plain
from hyperlaunch.errors import InputError

NAMES = [*KEYS, *SECTIONS, *GROUPS, "recipe", "defaults", "format_version", "search_path", "<<", "", "_self_"]
NAMES += ["model.args.a", "model.args.a.b", "tp.plan.*", "audit.allow.cp", "passes.extra._target_"] * 3
NAMES += ["vars", "vars.a", "vars.a.b", "hydra", "hydra.run.dir", "hydra.sweep.dir"]
PIECES = [
    *"[]{},:=-#&*!|>'\"%@~\\/. \t\n\r\0é\u2028\ufeff\udcff",
    *("0", "1", "2", "-1", "0.5", "1e999", "9" * 400, ".nan", "null", "yes", "off", "tiny", "h100", "a.yaml"),
    *(
        "???",
        "${",
        "${run.seed}",
        "${data.path}",
        "${model.args}",
        "${oc.env:HOME}",
        "${now:%}",
        "${vars.a}",
        "${oc.decode:${.steps}}",
        "\\${",
        "&a ",
        "*a",
    ),
    *(
        "[]",
        "{}",
        "[a]",
        "[[a]]",
        "{a: 1}",
        "{a: [1]}",
        "[{a: b}]",
        "---\n",
        "!!binary ",
        '"\\ud800"',
        "x" * 300,
    ),
]


def junk(rng):
    return "".join(rng.choices(PIECES, k=rng.choice([1, 1, 1, 2, 3])))


def mutate(text, rng):
    lines = text.splitlines(keepends=True)
    at, spot = rng.randrange(len(lines)), rng.randrange(len(text))
    return rng.choice(
        [
            text[:spot] + junk(rng) + text[spot + rng.randrange(3) :],
            "".join([*lines[:at], lines[at].partition(":")[0] + f": {junk(rng)}\n", *lines[at + 1 :]]),
            "".join([*lines[:at], rng.choice(["", rng.choice(lines)]), *lines[at + 1 :]]),
            f"{text}\n{rng.choice(NAMES)}: {junk(rng)}\n",
        ]
    )


def throw(seed, folder):
    rng = random.Random(seed)
    text = rng.choice(list(recipe_files().values())).read_text()
    for _ in range(rng.randrange(3)):
        text = mutate(text, rng)
    (folder / "my.yaml").write_bytes(text.encode(rng.choice(["utf-8", "utf-16"]), "surrogatepass"))
    overrides = [f"{rng.choice(['', '+'])}{rng.choice(NAMES)}={junk(rng)}" for _ in range(rng.randrange(3))]
    try:
        run = compose(["+recipe=my.yaml", *overrides])
    except InputError as error:
        assert len(str(error).splitlines()) == 1 and len(str(error)) < 1500
        return "refused"
    save_run(run, folder / "config.yaml")
    stored = to_plain(load_run(folder))
    assert stored == to_plain(run) | {"run": stored["run"]}
    assert from_plain(json.loads(json.dumps(to_plain(run)))) == run
    return "accepted"


@pytest.mark.long
def test_mutated_recipes_and_overrides(tmp_path):
    outcomes = Counter()
    for seed in range(160):
        try:
            outcomes[throw(seed, tmp_path)] += 1
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert min(outcomes["accepted"], outcomes["refused"]) >= 15
