"""What a run says before it compiles."""

import io

import pytest
import torch
from safetensors.torch import load_file, save_file

from hyperlaunch.config.compose import compose
from hyperlaunch.launch.ranks.supervisor import Supervisor
from hyperlaunch.train import assemble
from hyperlaunch.train.job import train
from tests.models.hub_folders import save_random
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
    monkeypatch.setattr(assemble, "build_step", stop)
    return opening


def test_a_run_names_what_it_trains_before_it_compiles(tmp_path, opening):
    assert opening(small_run(tmp_path, "run", "lora.rank=2", "lora.targets=[q_proj]")).splitlines() == [
        "Model       llama of depth 2 and width 16",
        "Parameters  5,616, of which 128 are trainable (2.28%, LoRA of rank 2)",
        "Tokenizer   none: the files hold token ids",
        "Data        train.npy: 161 tokens, in 20 sequences of 8",
        "Epochs      1.8, with train.steps=6 and train.global_batch_size=6",
        f"Layout      1 x {assemble.device_name(torch.device('cpu'))}",
    ]


@pytest.mark.parametrize(("vocab_size", "warns"), [(256, False), (384, False), (128256, True)])
def test_bytes_in_a_large_vocabulary_are_pointed_out(tmp_path, opening, vocab_size, warns):
    (tmp_path / "a.txt").write_text("The tide turns at noon. " * 10)
    shown = opening(small_run(tmp_path, "run", "data.path=a.txt", f"model.vocab_size={vocab_size}"))
    assert "Tokenizer   bytes (256 tokens)" in shown and ", all trainable" in shown
    assert ("a vocabulary of 128,256, but text is read as bytes" in shown) == warns == ("Warning" in shown)


SPOILED = {
    "zero": lambda rows: rows[46].zero_(),
    "decayed": lambda rows: rows[46].mul_(1e-12),
    "the mean, like another": lambda rows: rows[46::200].copy_(rows.mean(0)),
    "next to another": lambda rows: rows[46].copy_(rows[256] * 1.01),
}


@pytest.mark.parametrize("kind", SPOILED)
def test_a_counted_token_that_cannot_be_learned_is_named(tmp_path, opening, kind):
    def shown(*keys):
        common = ["model.pretrained=./base", "data.path=a.txt", "train.seq_len=8", "run.dir=run"]
        return opening(compose([*common, *keys]))

    (tmp_path / "a.txt").write_text("The tide turns at noon. " * 10)  # The full stop is byte 46.
    save_random(tmp_path / "base", "llama2")
    assert "Warning" not in shown("lora.rank=2")
    weights = load_file(file := tmp_path / "base/model.safetensors")
    SPOILED[kind](weights["lm_head.weight"])
    weights["lm_head.weight"][1].zero_()  # It is not in the data.
    save_file({name: weight.clone() for name, weight in weights.items()}, file)
    for keys in (["lora.rank=2"], ["model.freeze=[lm_head]"]):
        assert "the loss counts token 46, whose rows in the frozen lm_head.weight are untrained" in shown(
            *keys
        )
    for keys in ([], ["lora.rank=2", "lora.targets=[lm_head]"]):
        assert "Warning" not in shown(*keys)
