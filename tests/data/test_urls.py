"""Data in a bucket gives what the same files give on a disk."""

import gzip
import io
import json
import shutil
import struct

import numpy as np
import pytest

from hyperlaunch.cli.main import main
from hyperlaunch.data.pictures.decode import source_of
from hyperlaunch.data.records.fields import BadRecord
from hyperlaunch.data.sources.files import find_source
from hyperlaunch.errors import InputError
from hyperlaunch.machine.outages import PATIENCE_VARIABLE, Unreachable
from hyperlaunch.train.trainer import train
from tests.data.making import load
from tests.train.runs import column, rows, run_here, small_overrides, small_run

slow = pytest.mark.slow(shares="bucket")


def lines(*texts):
    return "".join(json.dumps({"text": text}) + "\n" for text in texts).encode()


def tokens(count, seed=0):
    return np.random.RandomState(seed).randint(8, 33, count)


def npy(values, dtype="<u2"):
    np.save(file := io.BytesIO(), np.asarray(values, dtype))
    return file.getvalue()


def megatron(name, values):
    lengths = np.array([10] * (len(values) // 10), "<i4")
    index = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, 4, len(lengths), 0) + lengths.tobytes()
    index += (40 * np.arange(len(lengths), dtype="<i8")).tobytes()
    return {f"{name}.bin": values.astype("<i4").tobytes(), f"{name}.idx": index}


def nanogpt(values):
    return np.array([20240520, 1, len(values), *[0] * 253], "<i4").tobytes() + values.astype("<u2").tobytes()


FILES = {
    "records/a.jsonl": lines("one", "two", "three"),
    "records/a-b.jsonl.gz": gzip.compress(lines("four", "five")),
    "records/a/é [1].csv": b"text\nsix\nseven\n",
    "records/.hidden/x.jsonl": lines("never"),
    "records/README.md": b"",
    "train-data/train.txt": b"a text to train on, " * 9,
    "train-data/val.txt": b"a text to evaluate on, " * 3,
    "shards/a.npy": npy(tokens(5000, 1), ">i8"),
    "shards/b.npy": npy(tokens(100, 2), "u1"),
    "gpt/x_train_1.bin": nanogpt(tokens(5000, 3)),
    "gpt/x_train_2.bin": tokens(5000, 4).astype("<u2").tobytes(),
    "gpt/x_val_0.bin": nanogpt(tokens(3000, 5)),
    **megatron("megatron/web", tokens(30000, 6)),
    **megatron("megatron/code", tokens(300, 7)),
}


def put(bucket, folder, files):
    for name, content in files.items():
        bucket.put(name, content)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def assert_same(first, second):
    assert (first.fingerprint, first.eval_fingerprint) == (second.fingerprint, second.eval_fingerprint)
    for ours, theirs in ((first.train, second.train), (first.eval, second.eval)):
        assert (ours is None) == (theirs is None)
        if ours is not None:
            assert len(ours) == len(theirs)
            np.testing.assert_equal(ours.arrays(range(12)), theirs.arrays(range(12)))


def downloads(bucket):
    return [each for each in bucket.requests if each.method == "GET" and each.key]


@pytest.mark.parametrize(
    ("entries", "keys"),
    [
        pytest.param(["records", "shards/*.npy"], {"weights": (1.0, 2.0)}, marks=pytest.mark.long),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (["records/"], {"eval_fraction": 0.3}),
                (["records/a*"], {}),
                (["**/*.jsonl"], {}),
                (["records/a/é [1].csv"], {}),
                (["records"], {"eval_path": ["records/a.jsonl"]}),
                (["train-data"], {"eval_split": ("validation",)}),
                (["gpt"], {"eval_split": ("val",), "shuffle": False}),
                (["gpt/x_train_?.bin"], {"eval_path": ["gpt/x_val_0.bin"]}),
                (["megatron/web", "megatron/code.idx"], {}),
                (["megatron/*.bin"], {}),
            ]
        ),
    ],
)
def test_the_data_is_that_of_the_same_files_on_a_disk(bucket, tmp_path, entries, keys):
    put(bucket, tmp_path, FILES)

    def load_from(root):
        held_out = [f"{root}/{entry}" for entry in keys.get("eval_path", ())]
        options = {"shuffle": True, **keys, "eval_path": held_out}
        return load(*(f"{root}/{entry}" for entry in entries), seq_len=16, **options)

    on_disk = load_from(tmp_path)
    for root in (bucket.url, f"file://{tmp_path}"):
        assert_same(at_url := load_from(root), on_disk)
        assert at_url.notes == [note.replace(str(tmp_path), root) for note in on_disk.notes]


@slow
def test_another_scheme_of_fsspec(tmp_path):
    import fsspec

    root, names = f"memory://{tmp_path.name}", ["records/a.jsonl", "megatron/web.bin", "megatron/web.idx"]
    for name in names:
        for place in (root, tmp_path):
            with fsspec.open(f"{place}/{name}", "wb") as file:
                file.write(FILES[name])
    assert_same(*(load(f"{place}/records", f"{place}/*/*.bin", shuffle=True) for place in (root, tmp_path)))


@slow
def test_a_saved_data_set_has_its_splits(bucket, tmp_path):
    import datasets

    splits = {name: datasets.Dataset.from_dict({"text": [name] * 3}) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for file in filter(lambda file: file.is_file(), tmp_path.rglob("*")):
        bucket.put(str(file.relative_to(tmp_path)), file.read_bytes())
    assert_same(*(load(f"{root}/saved", eval_split=("test",)) for root in (bucket.url, tmp_path)))


@slow
def test_records_are_downloaded_once_and_again_when_they_change(bucket):
    url = bucket.put("a.jsonl", lines("ab"))
    first = load(url)
    assert load(url).fingerprint == first.fingerprint and len(downloads(bucket)) == 1
    bucket.put("a.jsonl", lines("cd"))
    assert load(url).fingerprint != first.fingerprint


@slow
def test_a_key_cannot_lead_out_of_the_cache(bucket):
    bucket.put("data/a.jsonl", lines("ab"))
    bucket.put("data/../../../../../b.jsonl", lines("cd"))
    assert load(f"{bucket.url}/data").num_documents == 1


@slow
def test_the_first_step_on_shards_of_ten_times_the_size_costs_the_same(bucket, own_cache):
    costs = []
    for size in (100_000, 1_000_000):
        shutil.rmtree(own_cache)
        for shard in range(3):
            bucket.put(f"shards/{shard}.npy", npy(tokens(size, shard)))
        bucket.requests.clear()
        load(f"{bucket.url}/shards", seq_len=64, shuffle=True).train.arrays(range(24))
        fetched = sum(each.num_bytes for each in downloads(bucket))
        on_disk = sum(file.stat().st_size for file in own_cache.rglob("*") if file.is_file())
        costs.append((len(bucket.requests), fetched, on_disk))
    (num_requests, fetched, on_disk), large = costs
    assert large[0] == num_requests and large[1] == fetched < 60_000 and large[2] < on_disk + 32 < 4096


@slow
@pytest.mark.parametrize("content", [npy(tokens(5000, 1)), npy([1]), None], ids=["other", "short", "gone"])
def test_a_shard_that_changes_during_a_run_stops_it(bucket, content):
    url = bucket.put("a.npy", npy(tokens(5000)))
    samples = load(url, seq_len=8).train
    samples.arrays([100])
    bucket.remove("a.npy") if content is None else bucket.put("a.npy", content)
    with pytest.raises(InputError, match=f"{url} was changed or removed during the run"):
        samples.arrays([200])


@slow
@pytest.mark.parametrize(("token", "message"), [(40, "index 4000: token 40 is beyond"), (-1, "holds -1")])
def test_a_bad_token_is_refused_when_its_row_is_fetched(bucket, token, message):
    url = bucket.put("a.npy", npy([*tokens(4000), token, *tokens(99)], "<i4"))
    samples = load(url, seq_len=8, vocab_size=33).train
    with pytest.raises(InputError, match=f"{url}.*{message}"):
        samples.arrays([3, 500])


@slow
def test_an_outage_is_reported_once_and_waited_out(bucket, caplog, monkeypatch):
    values = tokens(5000)
    samples = load(bucket.put("a.npy", npy(values)), seq_len=8).train
    bucket.before = lambda *_: None if "Cannot reach" in caplog.text else 503
    assert samples.arrays([5, 50, 500])["tokens"][2].tolist() == values[4000:4008].tolist()
    assert caplog.text.count("Cannot reach") == 1
    bucket.is_down = True
    monkeypatch.setenv(PATIENCE_VARIABLE, "0")
    with pytest.raises(Unreachable, match=r"a\.npy could not be reached"):
        samples.arrays([5])


@slow
@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ("URL/none.jsonl", "data.path: URL/none.jsonl does not exist"),
        ("URL/*.csv", r"no object matches URL/\*.csv"),
        ("URL-not/a.jsonl", "data.path: URL-not.* is in a bucket that does not exist"),
        ("URL/bad.jsonl", "^URL/bad.jsonl:2"),
        ("URL/a.pdf", "URL/a.pdf has an unknown ending"),
        ("URL/cut.npy", r"^URL/cut.npy is not a whole \.npy array"),
        ("s3://me:hunter2@bucket/a.txt", "data.path=s3://bucket/a.txt was given with credentials"),
    ],
)
def test_a_message_names_the_url(bucket, entry, message):
    for name, content in {
        "bad.jsonl": lines("a") + b"{x\n",
        "a.pdf": b"a",
        "cut.npy": npy([1] * 9)[:-2],
    }.items():
        bucket.put(name, content)
    with pytest.raises(InputError, match=message.replace("URL", bucket.url)):
        load(entry.replace("URL", bucket.url))


@slow
def test_a_picture_beside_a_file_at_a_url_is_refused(bucket, tmp_path):
    (copy,) = find_source("data.path", bucket.put("a.jsonl", lines("a"))).fetched().files
    assert source_of(str(tmp_path / "a.png"), copy.parent) == tmp_path / "a.png"
    with pytest.raises(BadRecord, match="relative to a file at a URL"):
        source_of("a.png", copy.parent)


@slow
def test_a_run_moves_from_a_disk_to_a_bucket_and_notices_a_change_in_either(bucket, tmp_path):
    values = tokens(9000)
    put(bucket, tmp_path, {"a.npy": npy(values), "held.npy": npy(tokens(99))})

    def go(name, root, steps):
        keys = f"data.path={root}/a.npy", f"data.eval_path={root}/held.npy", "eval.every=2"
        return run_here(train, small_run(tmp_path, name, *keys, f"train.steps={steps}", "engine=eager"))

    go("unbroken", tmp_path, 4)
    go("moved", tmp_path, 2)
    assert "only their lengths and first tokens were compared" in go("moved", bucket.url, 4)
    assert column(tmp_path / "moved") == column(tmp_path / "unbroken")
    assert rows(tmp_path / "moved", "eval") == rows(tmp_path / "unbroken", "eval")
    values[5000] = 0
    put(bucket, tmp_path, {"a.npy": npy(values)})
    for name, root in (("unbroken", tmp_path), ("moved", bucket.url)):
        with pytest.raises(InputError, match="allow_changes"):
            go(name, root, 6)


def test_a_checkpoint_of_an_earlier_release_knows_its_token_file(tmp_path):
    (tmp_path / "a.npy").write_bytes(npy(tokens(5000)))
    assert load(tmp_path / "a.npy", seq_len=8).is_same_as("f96adfffc6b4f79f07d0fb8c1b302a8b", version="")


@slow
@pytest.mark.ranks
def test_the_commands_take_urls(bucket, tmp_path, capsys):
    shards, records = bucket.put("a.npy", npy(tokens(9000))), bucket.put("a.jsonl", lines("\x01\x02\x03" * 9))
    data = f"data.path=[{shards},{records}]", f"data.eval_path={shards}", "eval.max_samples=6"
    keys = small_overrides(tmp_path, "run", *data, "launch.nproc_per_node=2", "train.steps=2")
    for command in (
        ["data", "show", *keys],
        ["plan", *keys],
        keys,
        ["eval", str(tmp_path / "run")],
        ["verify", *keys],
    ):
        assert main(command) == 0, capsys.readouterr()
