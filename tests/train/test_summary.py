"""What a run says before it compiles."""

import io

import pytest
import torch

from hyperlaunch.distributed.device import device_name
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train import setup
from hyperlaunch.train.trainer import train
from tests.train.runs import run_here, small_run


class Compiling(Exception):
    pass


@pytest.fixture
def opening(monkeypatch, tmp_path):
    def stop(*arguments, **options):
        raise Compiling

    def opening(run):
        supervisor = Supervisor(io.StringIO())
        with pytest.raises(Compiling):
            run_here(train, run, supervisor)
        return supervisor.console.getvalue()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(setup, "build_engine", stop)
    return opening


def test_a_run_names_what_it_trains_before_it_compiles(tmp_path, opening):
    assert opening(small_run(tmp_path, "run", "lora.rank=2", "lora.targets=[q_proj]")).splitlines() == [
        "Model       llama of depth 2 and width 16",
        "Parameters  5,616, of which 128 are trainable (2.28%, LoRA of rank 2)",
        "Tokenizer   none: the files hold token ids",
        "Data        train.npy: 161 tokens, in 20 sequences of 8",
        "Epochs      1.8, with train.steps=6 and train.global_batch_size=6",
        f"Layout      1 x {device_name(torch.device('cpu'))}",
    ]


@pytest.mark.parametrize(("vocab_size", "warns"), [(256, False), (384, False), (128256, True)])
def test_bytes_in_a_large_vocabulary_are_pointed_out(tmp_path, opening, vocab_size, warns):
    (tmp_path / "a.txt").write_text("The tide turns at noon. " * 10)
    shown = opening(small_run(tmp_path, "run", "data.path=a.txt", f"model.vocab_size={vocab_size}"))
    assert "Tokenizer   bytes (256 tokens)" in shown and ", all trainable" in shown
    assert ("a vocabulary of 128,256, but text is read as bytes" in shown) == warns == ("Warning" in shown)
