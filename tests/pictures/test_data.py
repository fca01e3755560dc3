"""Records with pictures, as people save them, and what is refused of them."""

import base64
import csv
import io
import json
import subprocess
import sys
import threading
import time
from concurrent.futures import BrokenExecutor
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from multiprocessing.connection import wait

import numpy as np
import psutil
import pyarrow
import pyarrow.parquet
import pytest
import torch
from PIL import Image
from rich.console import Console

from hyperlaunch.config.job import Job
from hyperlaunch.data.pictures.decode import decode
from hyperlaunch.data.pictures.gallery import pictures_in
from hyperlaunch.data.pictures.processor import ProcessorSpec, load_processor
from hyperlaunch.data.pictures.reader import PictureReader, Request
from hyperlaunch.data.pictures.table import PictureWriter
from hyperlaunch.data.pictures.workers import start_workers
from hyperlaunch.data.show import show
from hyperlaunch.errors import InputError
from hyperlaunch.tasks.build import build_task
from hyperlaunch.tasks.pictures import with_pictures_settled
from tests.pictures.families import ID
from tests.pictures.reference import encoded_chats, noise, picture_run, text, write_chats, write_records


def saved(image, kind="PNG", **options):
    image.save(content := io.BytesIO(), kind, **options)
    return content.getvalue()


PNG = saved(noise(0, (30, 20)))
BASE64 = base64.b64encode(PNG).decode()
ANSWER = {"role": "assistant", "content": "A"}
LESS_USUAL = {"file_name": "a.png", "img_paths": ["a.png"], "image_base64": BASE64, "Screenshot": "a.png"}


def chat(content, **fields):
    return {"messages": [{"role": "user", "content": content}, ANSWER], **fields}


def with_part(**part):
    return chat([part, text("Q")])


@pytest.fixture
def load(tmp_path, checkpoint):
    (tmp_path / "a.png").write_bytes(PNG)

    def load(records, *overrides, family="qwen3_vl"):
        file = write_records(tmp_path / "a.jsonl", records) if isinstance(records, list) else records
        apart = "data.share_prefixes=false"  # Many of these records are equal.
        run = picture_run(checkpoint(family), file, tmp_path / "run", apart, *overrides)
        job = with_pictures_settled(Job(run))
        load.job = job
        return build_task(job.task).load_data(job.data, checkpoint(family), None)

    return load


def documents_of(data):
    """The tokens of each document, and the checksums of its pictures."""
    arrays, found = data.train.arrays(range(len(data.train))), []
    for row, positions in enumerate(arrays["positions"]):
        for places in np.split(np.arange(len(positions)), np.flatnonzero(positions == 0)[1:]):
            pictures = [
                data.gallery[number].checksum for number, _ in pictures_in(arrays["pictures"][row, places])
            ]
            if (arrays["labels"][row, places] >= 0).any():
                found.append((arrays["tokens"][row, places].tolist(), pictures))
    return found


def test_every_spelling_of_a_picture_gives_the_same_document(load, tmp_path):
    url, parts = f"data:image/png;base64,{BASE64}", [{"type": "image"}, text("Q")]
    records = [
        chat(parts, images=["a.png"]),
        chat(json.dumps(parts), images=json.dumps(["a.png"])),
        chat(
            [{"type": "image", "text": None, "index": 0}, text("Q") | {"image": None}],
            image=str(tmp_path / "a.png"),
        ),
        *(with_part(type="image", **{name: "a.png"}) for name in ("path", "image", "url")),
        with_part(type="image", image=f"file://{tmp_path}/a.png"),
        with_part(type="image", base64=BASE64),
        with_part(type="image", source={"type": "base64", "data": BASE64}),
        with_part(type="image_url", image_url={"url": url, "detail": "low"}),
        with_part(type="input_image", image_url=url),
        chat([{"image": "a.png"}, {"text": "Q"}]),
        chat("<image>Q", images=[BASE64]),
        chat(
            "<image>Q",
            image={"bytes": BASE64, "path": "elsewhere.png"},
            image_url="https://example.invalid/a",
        ),
        chat("Q", image=".\\a.png"),
        {"messages": [{"role": "user", "content": "Q", "images": [BASE64]}, ANSWER]},
        {"prompt": "Q", "completion": "A", "image_path": "a.png"},
        chat("Q", image="a.png", image_name="first.png"),
        *(chat("Q", **{name: cell}) for name, cell in LESS_USUAL.items()),
        {"messages": [chat("Q")["messages"][0], ANSWER | {"content": [text("A")]}], "images": ["a.png"]},
    ]
    documents = documents_of(load(records))
    assert len(documents) == len(records) and all(each == documents[0] for each in documents)
    assert load(records).gallery.num_distinct() == 1
    assert documents[0][0].count(ID["<|image_pad|>"]) == 8 and len(documents[0][1]) == 1


def test_an_image_folder_trains_on_its_pictures(load, tmp_path):
    (folder := tmp_path / "folder").mkdir()
    (folder / "b.png").write_bytes(PNG)
    write_records(folder / "metadata.jsonl", [{"file_name": "b.png", "text": "Noise"}])
    data = load(folder)
    assert data.fingerprint == load([{"image": "a.png", "text": "Noise"}]).fingerprint and not data.notes


def test_a_field_without_a_picture_gives_a_chat_of_text(load):
    remarks = {"file_name": "a.svg", "image_name": "a cat", "cover_image": "https://example.invalid/a.png"}
    assert load([chat("Q", **remarks)]).gallery is None
    empty = ([None], [""], " ", "[null]", {"bytes": None, "path": None})
    documents = documents_of(load([chat("Q", image="a.png"), *(chat("Q", image=x) for x in empty)]))
    assert sorted(len(pictures) for _, pictures in documents) == [0, 0, 0, 0, 0, 1]


@pytest.mark.long
def test_tables_give_what_json_lines_give(load, tmp_path):
    rows = [
        {"prompt": "Q", "completion": "A", "image": "a.png"},
        {"prompt": "R", "completion": "B", "image": ""},
    ]
    expected = load(rows).fingerprint
    for name, cell in {"plain": "a.png", "listed": "['a.png']", "encoded": BASE64}.items():
        with (tmp_path / f"{name}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0].keys(), ["Q", "A", cell], rows[1].values()])
        assert load(tmp_path / f"{name}.csv").fingerprint == expected
    feature = {"bytes": PNG, "path": None}
    cells = {"image": PNG, "images": [feature], "any_name": feature, "Image": "a.png", "jpg": PNG}
    for name, cell in cells.items():
        table = pyarrow.table({"prompt": ["Q", "R"], "completion": ["A", "B"], name: [cell, None]})
        pyarrow.parquet.write_table(table, tmp_path / f"{name}.parquet")
        assert load(tmp_path / f"{name}.parquet").fingerprint == expected
    questions = [{"type": "image", "image": feature}, text("Q")], [text("R")]
    table = pyarrow.table({"prompt": [[{"role": "user", "content": x}] for x in questions]})
    pyarrow.parquet.write_table(table.append_column("completion", [["A", "B"]]), tmp_path / "parts.parquet")
    assert load(tmp_path / "parts.parquet").fingerprint == expected


@pytest.mark.slow
def test_the_image_feature_of_datasets_is_read(load, tmp_path):
    import datasets

    from hyperlaunch.data.sources.hub import _write_arrow

    rows = [chat("<image>Q", image=str(tmp_path / "a.png"))]
    expected = load(rows).fingerprint
    dataset = datasets.Dataset.from_list(rows).cast_column("image", datasets.Image())
    dataset.save_to_disk(tmp_path / "saved")
    _write_arrow(dataset, tmp_path / "downloaded.arrow")
    (tmp_path / "a.png").unlink()  # as the files of a download go
    assert [load(tmp_path / name).fingerprint for name in ("saved", "downloaded.arrow")] == [expected] * 2


@pytest.mark.long
def test_tokens_and_labels_are_the_processors_own(load, tmp_path, checkpoint):
    file = write_chats(tmp_path)
    arrays = load(file, "data.pack=false", "data.shuffle=false", family="gemma3").train.arrays(range(6))
    for row, (inputs, labels) in enumerate(encoded_chats(checkpoint("gemma3"), file)):
        length = labels.shape[1] - 1
        assert arrays["tokens"][row, :length].tolist() == inputs["input_ids"][0, :-1].tolist()
        assert arrays["labels"][row].tolist() == labels[0, 1:].tolist() + [-100] * (320 - length)


REFUSED = {
    "missing": (chat("<image>Q", image="b.png"), r"the picture .*b\.png does not exist"),
    "cut short": (
        chat("<image>Q", image="cut.jpg"),
        r"the picture .*cut\.jpg is broken \(image file is trunc",
    ),
    "no picture": (chat("<image>Q", image="a.jsonl"), "is broken, or in none of the formats"),
    "too large": (chat("<image>Q", image="large.png"), "has 300 x 200 pixels, and data.max_picture_pixels"),
    "too narrow": (chat("<image>Q", image="line.png"), "processor fails on a picture of 900 x 1 pixels"),
    "too few": (chat("<image><image>Q", image="a.png"), "has 2 placeholders for 1 picture"),
    "too many": (chat("<image>Q", images=["a.png"] * 2), "has 1 placeholder for 2 pictures"),
    "no part": (chat([text("Q")], image="a.png"), "has 0 placeholders for 1 picture"),
    "stray token": (chat("<|image_pad|>Q"), r"<\|image_pad\|> stands for no picture"),
    "two fields": (chat("Q", image="a.png", photo="a.png"), r"data.fields.images=\[image,photo\]"),
    "numbered": (chat("Q", image_1="a.png", image_2="a.png"), r"data.fields.images=\[image_1,image_2\]"),
    "bucket": (chat("Q", image="s3://bucket/a.png"), "pictures are not read from s3://"),
    "url": (
        chat("Q", image="https://me:pw@example.invalid/a?key"),
        r"https://example.invalid/a .*fetch_urls",
    ),
    "video": (with_part(type="video", video="a.mp4"), "holds video, and only text and pictures"),
    "audio": (chat("Q", audio="a.wav"), "the field audio holds audio"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_record_is_refused_with_its_line(load, tmp_path, fault):
    (tmp_path / "cut.jpg").write_bytes(saved(noise(0, (90, 90)), "JPEG")[:-900])
    Image.new("RGB", (300, 200)).save(tmp_path / "large.png")
    Image.new("RGB", (900, 1)).save(tmp_path / "line.png")
    record, message = REFUSED[fault]
    with pytest.raises(InputError, match=rf"a\.jsonl:2: .*{message}"):
        load([chat("Q", image="a.png"), record], "data.max_picture_pixels=50000")


def test_a_mark_is_refused_also_where_no_record_has_a_picture(load):
    with pytest.raises(InputError, match=r"a\.jsonl:1: the record has 1 placeholder for 0 pictures"):
        load([chat("<image>Q")])


@pytest.mark.ranks
def test_workers_end_with_a_parent_that_is_killed():
    code = "from hyperlaunch.data.pictures import workers\npool = workers.start_workers(2)\ninput('\\n')"
    with subprocess.Popen(
        [sys.executable, "-c", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as parent:
        parent.stdout.readline()
        assert len(psutil.Process(parent.pid).children()) == 2
        parent.kill()
        parent.communicate(timeout=20)  # It returns once no process holds the pipe.


@pytest.mark.ranks
def test_a_worker_that_dies_ends_the_others():
    pool = start_workers(3)
    workers, naps = list(pool._processes.values()), [pool.submit(time.sleep, 60) for _ in range(3)]
    try:
        workers[0].kill()
        assert isinstance(naps[-1].exception(20), BrokenExecutor)
        assert all(wait([worker.sentinel], 20) for worker in workers)
    finally:
        for worker in workers:
            worker.kill()


def add_up():
    return torch.ones(1 << 20).sum().item()


@pytest.mark.ranks
def test_a_worker_can_use_torch_after_its_parent_has():
    num_threads = torch.get_num_threads()
    torch.set_num_threads(2)
    expected, pool = add_up(), start_workers(1)
    try:
        assert pool.submit(add_up).result(20) == expected
    finally:
        torch.set_num_threads(num_threads)
        for worker in list(pool._processes.values()):
            worker.kill()


def test_a_processor_that_lacks_a_package_names_it(checkpoint, monkeypatch):
    monkeypatch.setattr("transformers.models.smolvlm.processing_smolvlm.num2words", None)
    with pytest.raises(InputError, match=r"its processor lacks a package: .*num2words.* Install it\.$"):
        load_processor.__wrapped__(ProcessorSpec(checkpoint("smolvlm")))


def test_sound_and_video_are_refused_by_name_also_where_no_record_has_a_picture(load):
    for kind in ("audio", "video"):
        with pytest.raises(InputError, match=rf"a\.jsonl:1: .* holds {kind}, which cannot be trained"):
            load([with_part(type=kind, path="clip")])


def test_keys_for_pictures_are_honoured_or_refused(load):
    record = chat("Q", image="a.png")
    assert load([record], "+data.processor_args.max_pixels=256").gallery[0].num_features == 2
    assert len(load([chat("Q", left="a.png", right="a.png")], "data.fields.images=[left,right]").gallery) == 2
    assert load([record], "data.allow_dropped=[media]").gallery is None
    with pytest.raises(
        InputError, match=r"processor_args.max_pixel is no argument .* Did you mean max_pixels"
    ):
        load([record], "+data.processor_args.max_pixel=256")
    with pytest.raises(
        InputError, match=r"model.train_vision has no effect with data in which no record has"
    ):
        load([chat("Q")], "model.train_vision=true")
    with pytest.raises(InputError, match=r"only objective=next_token, dpo and grpo take"):
        load([record], "objective=distill", "objective.teacher=some/teacher")


def test_a_url_is_fetched_once_if_the_key_allows_it(load, tmp_path):
    with HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(
            InputError, match=r"a\.jsonl:1: the picture .*b\.png cannot be read: HTTP Error 404"
        ):
            load([chat("Q", image=f"{url}/b.png")], "data.fetch_urls=true")
        with pytest.raises(InputError, match="its URL is broken") as refusal:
            load([chat("Q", image="http://me:secret@127.0.0.1/a.png")], "data.fetch_urls=true")
        assert "secret" not in str(refusal.value)
        (tmp_path / "a.png").rename(tmp_path / "caf\xe9 1.png")
        data = load([chat("Q", image=f"{url}/caf\xe9 1.png")], "data.fetch_urls=true")
        server.shutdown()
    assert data.gallery[0].image(10**6).tobytes() == noise(0, (30, 20)).tobytes()


def test_a_changed_picture_is_other_data_and_is_noticed_in_a_run(load, tmp_path):
    file = write_records(tmp_path / "a.jsonl", [chat("Q", image="a.png")])
    before = load(file)
    noise(1, (30, 20)).save(tmp_path / "a.png")
    assert load(file).fingerprint != before.fingerprint
    with pytest.raises(InputError, match=r"a\.jsonl:1: the picture .* has changed since the run began"):
        PictureReader(before.gallery, num_workers=1).get(Request((0,)))
    (tmp_path / "a.png").write_bytes(PNG)
    assert load(file).fingerprint == before.fingerprint


def test_a_picture_that_changes_as_it_is_prepared_leaves_nothing_stale(load, tmp_path, monkeypatch):
    file, finish = write_records(tmp_path / "a.jsonl", [chat("Q", image="a.png")]), PictureWriter.finish
    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while they were read"):
        patch.setattr(
            PictureWriter, "finish", lambda *x: noise(1, (9, 9)).save(tmp_path / "a.png") or finish(*x)
        )
        load(file)
    assert load(file).gallery[0].image(100).size == (9, 9)


def test_no_length_cuts_a_picture_in_half(load, tmp_path):
    messages = [{"role": "user", "content": "Q"}, ANSWER, {"role": "user", "content": "<image>"}, ANSWER]
    file, counts = write_records(tmp_path / "a.jsonl", [{"messages": messages, "image": "a.png"}]), []
    for length in range(30, 42):
        arrays = load(file, f"train.seq_len={length}").train.arrays(range(1))
        counts.append(int((arrays["tokens"] == ID["<|image_pad|>"]).sum()))
        assert counts[-1] == (arrays["pictures"] == 0).sum() and ID["<|image_pad|>"] not in arrays["labels"]
    assert counts == sorted(counts) and set(counts) == {0, 8}


def test_data_show_marks_each_picture(load, checkpoint):
    data = load([chat("Q<image>", image="a.png"), {"text": "See <image>.", "image": "a.png"}])
    console = Console(file=io.StringIO())
    show(load.job.data, data, checkpoint("qwen3_vl"), 1, console, str)
    mark = "<|vision_start|>[picture of 30 x 20 pixels: 8 tokens]<|vision_end|>"
    assert f"Q{mark}<end>" in console.file.getvalue() and f"{mark}\u27e6.<end>" in console.file.getvalue()


def test_a_picture_is_decoded_as_a_viewer_shows_it():
    upright, exif = noise(0, (3, 2)), Image.Exif()
    exif[0x0112] = 6  # Turn it clockwise to view it.
    turned = saved(upright.transpose(Image.Transpose.ROTATE_90), exif=exif)
    assert decode(turned, 100).tobytes() == upright.tobytes()
    exif[0x011A] = 72.0  # Some cameras write this number as text.
    faulty = exif.tobytes().replace(b"\x01\x1a\0\x05\0\0\0\x01", b"\x01\x1a\0\x02\0\0\0\x08")
    assert faulty != exif.tobytes() and decode(saved(upright, "JPEG", exif=faulty), 100).size == (2, 3)
    palette = Image.new("P", (1, 1))
    palette.putpalette([200, 0, 0])
    files = {
        (128, 128, 128): saved(Image.fromarray(np.full((1, 1), 32896, np.uint16))),
        (255, 255, 255): saved(palette, transparency=0),
        (200, 0, 0): saved(palette, "GIF"),
        (127, 127, 127): saved(Image.new("LA", (1, 1), (0, 128))),
        (0, 255, 255): saved(Image.new("CMYK", (1, 1), (255, 0, 0, 0)), "TIFF"),
    }
    assert [decode(file, 100).getpixel((0, 0)) for file in files.values()] == list(files)
