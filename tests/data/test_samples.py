import numpy as np
import pytest

from hyperlaunch.config.schema.layout import BatchShape, Mesh
from hyperlaunch.config.schema.training import TrainConfig
from hyperlaunch.data.order import Batching, dealt, mixed, shares_of, shuffled
from hyperlaunch.data.run_length import RunLength
from hyperlaunch.engine.batches import training_batches
from hyperlaunch.engine.trimming import Shape, Trimmer
from hyperlaunch.errors import InputError
from tests.data.making import load


def save(file, tokens):
    np.save(file, tokens)
    return file


def firsts(samples, indices):
    return samples.batch(indices).tokens[:, 0].tolist()


@pytest.mark.parametrize("dtype", ["u1", "i2", ">u2", "i4", "u8"])
def test_sample_i_of_a_token_file(tmp_path, dtype):
    data = load(save(tmp_path / "a.npy", np.arange(16).astype(dtype)), seq_len=4, vocab_size=16)
    batch = data.train.batch(range(1, 4))
    assert len(data.train) == 3
    assert batch.tokens.tolist() == [[4, 5, 6, 7], [8, 9, 10, 11], [0, 1, 2, 3]]
    assert (batch.labels == batch.tokens + 1).all()
    assert batch.positions is None and batch.tokens.dtype == batch.labels.dtype == np.int64


def test_no_sample_spans_two_token_files(tmp_path):
    for name, tokens in (("a", range(6)), ("b", range(10, 12)), ("c", range(20, 25))):
        save(tmp_path / f"{name}.npy", np.array(tokens))
    data = load(tmp_path, seq_len=2)
    assert firsts(data.train, range(5)) == [0, 2, 20, 22, 0]
    assert any("b.npy has 2 tokens, and a sequence needs 3" in note for note in data.notes)


@pytest.mark.parametrize(
    ("tokens", "message"),
    [
        (np.array([1, 2, 300, 4]), "index 2: token 300 is beyond the model's vocabulary of 300"),
        (np.array([1, -100, 3]), "index 1 holds -100, which is no token"),
        (np.zeros((2, 3), int), r"shape \[2, 3\]"),
        (np.zeros(5), "holds float64"),
        (np.array([{}, {}]), r"not a whole \.npy array"),
        (np.zeros(0, int), "gives no sample"),
    ],
)
def test_a_bad_token_file_is_refused(tmp_path, tokens, message):
    with pytest.raises(InputError, match=rf"a\.npy.*{message}"):
        load(save(tmp_path / "a.npy", tokens), seq_len=2, vocab_size=300)


@pytest.mark.parametrize("size", [0, 20, 150])
def test_a_token_file_that_was_cut_is_refused(tmp_path, size):
    file = save(tmp_path / "a.npy", np.arange(100))
    file.write_bytes(file.read_bytes()[:size])
    with pytest.raises(InputError, match=r"not a whole \.npy array"):
        load(file, seq_len=2)


def test_each_epoch_is_a_new_permutation_whoever_asks(tmp_path):
    file = save(tmp_path / "a.npy", np.arange(51))
    samples = load(file, seq_len=1, shuffle=True).train
    first, second = firsts(samples, range(50)), firsts(samples, range(50, 100))
    assert sorted(first) == sorted(second) == list(range(50))
    assert len({tuple(first), tuple(second), tuple(range(50))}) == 3
    assert firsts(load(file, seq_len=1, shuffle=True).train, range(47, 53)) == first[47:] + second[:3]
    assert firsts(load(file, seq_len=1, shuffle=True, seed=1).train, range(50)) != first


@pytest.mark.parametrize("size", [1, 2, 3, 16, 17, 257])
def test_the_shuffle_is_a_permutation(size):
    assert sorted(shuffled(index, size, "key") for index in range(size)) == list(range(size))


def test_the_shuffle_spreads_neighbours_over_a_size_that_no_table_could_hold():
    tenths = [shuffled(index, 10**15, "key") // 10**14 for index in range(1000)]
    assert all(70 < tenths.count(tenth) < 130 for tenth in range(10))


def test_the_order_is_the_one_that_saved_runs_rely_on():
    assert [shuffled(index, 1000, "0 0 0") for index in range(5)] == [962, 837, 768, 671, 146]


def test_any_stretch_holds_the_sources_in_proportion_and_skips_no_sample():
    weights = (0.5, 0.3, 0.15, 0.05)
    picks = [mixed(index, shares_of(weights)) for index in range(400)]
    for source, weight in enumerate(weights):
        assert [at for which, at in picks if which == source] == list(range(round(400 * weight)))
        taken = np.cumsum([which == source for which, _ in picks])
        assert abs(taken - weight * np.arange(1, 401)).max() < 2


def test_sources_mix_by_weight_each_through_its_own_epochs(tmp_path):
    files = save(tmp_path / "a.npy", np.arange(3)), save(tmp_path / "b.npy", np.arange(100, 200))
    assert firsts(load(*files, seq_len=1, weights=(3.0, 1.0)).train, range(8)) == [0, 1, 0, 100, 1, 0, 1, 101]
    assert firsts(load(*files, seq_len=1).train, range(4)) == [0, 1, 100, 101]


def test_evaluation_takes_each_sample_once_in_order(tmp_path):
    files = [save(tmp_path / f"{start}.npy", np.arange(start, start + 3)) for start in (10, 20, 30)]
    held_out = load(files[0], eval_path=files[1:], seq_len=1, shuffle=True).eval
    assert held_out.batch(range(6)).labels[:, 0].tolist() == [21, 22, 31, 32, -100, -100]


@pytest.mark.parametrize(("size", "batch_size"), [(10, 4), (8, 4), (3, 4), (1, 1)])
def test_epochs_take_each_sample_once_on_any_layout_and_from_any_step(tmp_path, size, batch_size):
    samples = load(save(tmp_path / "a.npy", np.arange(size + 1)), seq_len=1, shuffle=True).train
    per_epoch, batching = -(-size // batch_size), Batching(batch_size, size)
    steps = range(1, 3 * per_epoch + 1)
    train = TrainConfig(steps=None, epochs=3, global_batch_size=batch_size)

    def labels(num_ranks, done, position):
        """Those of the last rank."""
        shape = BatchShape(batch_size, batch_size // num_ranks, 1)
        trimmer = Trimmer(shape, Mesh(fsdp=num_ranks), num_ranks - 1, Shape(shape.micro_batch_size, 1))
        batches = training_batches(samples, ["labels"], trimmer, RunLength(train, size, done, position))
        return [tensors["labels"][:, 0].tolist() for _, tensors in batches]

    whole = labels(1, 0, 0)
    for epoch in np.reshape(whole, (3, -1)).tolist():
        assert sorted(epoch[:size]) == list(range(1, size + 1))
        assert epoch[size:] == [-100] * (per_epoch * batch_size - size)
    for done in steps:
        position = batching.position_after(0, done)
        assert position == (np.array(whole[:done]) != -100).sum()
        last_rank = labels(batch_size, done, position)
        assert last_rank == [batch[-1:] for batch in whole[done:]]


@pytest.mark.parametrize("size", [1, 2, 7, 12, 64])
def test_dealing_keeps_a_steps_samples(size):
    assert sorted(dealt(np.random.default_rng(size).random(size).tolist())) == list(range(size))


@pytest.mark.parametrize("num_ranks", [2, 4, 8])
def test_dealing_evens_the_ranks_in_each_micro_batch(num_ranks):
    def waiting(costs):
        return costs.reshape(num_ranks, -1).max(0).sum() / costs.sum() * num_ranks - 1

    costs = np.random.default_rng(0).random(64)
    assert waiting(costs[dealt(costs.tolist())]) < waiting(costs) / 4
