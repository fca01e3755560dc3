import io

import numpy as np
from rich.console import Console

from hyperlaunch.config.job import Job
from hyperlaunch.data.show import show
from hyperlaunch.tasks.build import build_task
from tests.data.making import chat, make_run, write_records


def printed(run, encoding="utf-8", **options):
    out = io.TextIOWrapper(io.BytesIO(), encoding)
    job, console = Job(run), Console(file=out, width=20, **options)
    task = build_task(job.task)
    show(job.data, task.load_data(job.data, None, None), None, 1, console, task.name_document)
    return out.buffer.getvalue().decode(encoding)


def test_counted_tokens_are_marked_without_colour(tmp_path, tokenizer):
    file = write_records(tmp_path / "a.jsonl", [chat("é?", "the cat"), {"text": "ab"}])
    assert printed(make_run(file, tokenizer=tokenizer, seq_len=64)).endswith(
        "Sequence 1: 7 tokens counted, 35 of padding\n"
        "--- document 1, positions 0 to 26\n"
        "<start>user\né?<end>\n<start>assistant\n⟦the cat<end>⟧\n"
        "--- document 2, positions 0 to 1\n"
        "a⟦b<end>⟧\n"
    )


def test_text_cannot_pass_for_markup_a_mark_or_a_terminal_command(tmp_path):
    records = [{"text": "-[/bold] :cat: \x1b]0;title\x07\r\x9b\u202e⟧"}, {"text": ""}]
    run = make_run(write_records(tmp_path / "[red]\x1b[2J.jsonl", records))
    text = printed(run, force_terminal=True, color_system="standard")
    assert r"⟦[/bold] :cat: \x1b]0;title\x07\r\x9b\u202e\u27e7⟧" in text
    assert r"[red]\x1b[2J.jsonl:2" in text


def test_a_terminal_without_unicode_gets_plain_marks(tmp_path):
    file = write_records(tmp_path / "a.jsonl", [{"prompt": "a", "completion": "é"}])
    assert printed(make_run(file, pack=False), "ascii").endswith("254 of padding\na{{\\xe9}}\n")


def test_token_files_show_numbers_unless_a_tokenizer_is_named(tmp_path):
    np.save(tmp_path / "a.npy", list(b"abc"))
    assert printed(make_run(tmp_path / "a.npy", seq_len=2)).endswith(" 97⟦ 98 99⟧\n")
    assert printed(make_run(tmp_path / "a.npy", seq_len=2, tokenizer="bytes")).endswith("a⟦bc⟧\n")
