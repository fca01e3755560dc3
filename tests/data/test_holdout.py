import json

import numpy as np
import pytest

from hyperlaunch.config.job import Job
from hyperlaunch.data.load import load_data
from hyperlaunch.errors import InputError
from tests.data.making import CHATML, chat, load, make_run, marked, write_records, write_tokenizer


def texts(numbers):
    return [{"text": f"-{number}"} for number in numbers]


def numbers_in(samples):
    return sorted(int(text.strip("-[]")) for text in marked(samples))


def test_the_split_is_by_record_and_depends_on_the_seed_alone(tmp_path):
    file = write_records(tmp_path / "a.jsonl", texts(range(47)))
    data = load(file, eval_fraction=0.25)
    held_out = numbers_in(data.eval)
    assert len(held_out) == 12 and sorted(held_out + numbers_in(data.train)) == list(range(47))
    assert data.num_documents == 35 and data.fingerprint != load(file).fingerprint

    (tmp_path / "one_line.json").write_text(json.dumps(texts(range(47))))
    other = load(tmp_path / "one_line.json", eval_fraction=0.25, seq_len=8, shuffle=True)
    assert numbers_in(other.eval) == held_out
    assert (
        numbers_in(load_data(Job(make_run(file, eval_fraction=0.25)).data, None, None, training=False).eval)
        == held_out
    )

    reseeded = load(file, eval_fraction=0.25, seed=1)
    assert numbers_in(reseeded.eval) != held_out
    assert reseeded.fingerprint != data.fingerprint and reseeded.eval_fingerprint != data.eval_fingerprint


def test_several_sources_give_their_shares_of_one_rounded_total(tmp_path):
    files = [
        write_records(tmp_path / f"{at}.jsonl", texts(range(100 * at, 100 * at + 14))) for at in range(3)
    ]
    held_out = numbers_in(load(*files, eval_fraction=0.1, weights=(1.0, 2.0, 3.0)).eval)
    assert [number // 100 for number in held_out] == [0, 1, 1, 2]


def test_the_documents_of_one_chat_stay_on_one_side(tmp_path):
    template = CHATML.replace(
        "m.content", "m.content if loop.last or m.role == 'user' else m.content | upper"
    )
    folder = write_tokenizer(tmp_path / "tokenizer", template=template)
    file = write_records(tmp_path / "a.jsonl", [chat(str(number), "b", "c", "d") for number in range(10)])
    data = load(file, tokenizer=folder, eval_fraction=0.3)
    held_out, trained = (
        [text.split("\n")[1] for text in marked(each, folder)] for each in (data.eval, data.train)
    )
    assert len(held_out) == 6 and len(set(held_out)) == 3
    assert len(trained) == 14 and not set(held_out) & set(trained)


def test_a_stream_gives_its_end(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(20))
    data = load(tmp_path / "a.npy", eval_fraction=0.25, seq_len=2)
    assert data.train.batch(range(len(data.train))).labels.ravel().tolist() == list(range(1, 15))
    assert data.eval.batch(range(len(data.eval))).tokens.tolist() == [[15, 16], [17, 18]]
    with pytest.raises(InputError, match=r"nothing to evaluate on: .* fill no sequence of train\.seq_len=8"):
        load(tmp_path / "a.npy", eval_fraction=0.25, seq_len=8)


@pytest.mark.parametrize(
    ("fraction", "message"),
    [
        (
            0.1,
            r"data\.eval_fraction=0\.1 leaves nothing to evaluate on: it holds out 0 of 4 records\. Raise it",
        ),
        (0.9, r"gives no sample\. data\.eval_fraction=0\.9 leaves too little of it"),
    ],
)
def test_an_empty_side_is_refused(tmp_path, fraction, message):
    with pytest.raises(InputError, match=message):
        load(write_records(tmp_path / "a.jsonl", texts(range(4))), eval_fraction=fraction)
