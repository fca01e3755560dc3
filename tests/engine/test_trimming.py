"""Which rows run where, and on which programs."""

import random
from dataclasses import replace

import pytest

from hyperlaunch.config.schema.layout import BatchShape, Mesh
from hyperlaunch.engine.trimming import Part, Shape, Trimmer, rounded_length

WHOLE = Shape(1, 1024)


def trimmer(size=8, num_ranks=1, rank=0, rows=1, **fields):
    batch = BatchShape(size, rows, WHOLE.length)
    return Trimmer(batch, Mesh(fsdp=num_ranks), rank, Shape(rows, WHOLE.length), **fields)


def test_full_rows_stay_where_the_data_has_put_them():
    found = trimmer(num_ranks=2, rank=1).arrange([1024, 1000] * 4, 1)
    assert found.parts == (Part(WHOLE, 4),) and found.places == [4, 5, 6, 7]


def test_the_rows_of_a_short_batch_are_shared_out():
    found = [trimmer(num_ranks=2, rank=rank).arrange([1024] * 3 + [0] * 5, 1) for rank in range(2)]
    assert [each.parts for each in found] == [(Part(WHOLE, 2),)] * 2
    assert [each.places for each in found] == [[0, 2], [1, None]]


@pytest.mark.parametrize(("counts", "expected"), [(range(2, 99), 3), (range(2, 99, 2), 4), (range(8, 99), 8)])
def test_a_schedule_gets_a_number_of_micro_batches_that_it_takes(counts, expected):
    assert trimmer(counts=counts).arrange([9] * 3 + [0] * 5, 1).parts == (Part(WHOLE, expected),)


def test_short_rows_follow_long_ones_only_where_the_gradients_have_room_and_from_their_step_on():
    lengths, short = [60] * 7 + [1000], Shape(1, 64)
    roomy = trimmer(others={short: 5}, most_in_a_later_part=64)
    assert roomy.arrange(lengths, 5).parts == (Part(WHOLE, 1), Part(short, 7))
    assert roomy.arrange(lengths, 4).parts == (Part(WHOLE, 8),)
    assert replace(roomy, most_in_a_later_part=63).arrange(lengths, 5).parts == (Part(WHOLE, 8),)


def test_a_program_comes_in_when_it_has_paid_however_long_the_run_is():
    steps, own = [(1.0, [1000] + [60] * 7)], trimmer(most_in_a_later_part=1024)
    spared = 7 * (1024 - 64)
    assert own.worthwhile(steps, 10 * spared, 9, any_rows=False) == {}
    for num_steps in (10, 10**6):
        assert own.worthwhile(steps, 10 * spared, num_steps, any_rows=False) == {Shape(1, 64): 10}


def test_short_rows_share_a_micro_batch_where_each_has_a_cost_of_its_own():
    own = replace(trimmer(overhead=512), first=Shape(1, 64))
    assert own.worthwhile([(1.0, [60] * 8)], 1, 1, any_rows=True) == {Shape(8, 64): 1}


@pytest.mark.parametrize("seed", range(40))
def test_each_row_runs_once_on_a_program_that_holds_it(seed):
    draw = random.Random(seed)
    num_ranks, rows, count = draw.choice([1, 2, 3]), draw.choice([1, 2, 6]), draw.choice([1, 2, 5])
    size, keeps = num_ranks * rows * count, draw.random() < 0.25
    lengths = [min(int(draw.lognormvariate(5, 1)) + 1, 1024) for _ in range(draw.randint(1, size))]
    lengths += [0] * (size - len(lengths))
    own = trimmer(size, num_ranks, 0, rows, overhead=32, most_in_a_later_part=700, keeps_micro_batches=keeps)
    own = replace(own, others={} if keeps else own.worthwhile([(1.0, lengths)], 1, 1, any_rows=True))
    found = [replace(own, rank=rank).arrange(lengths, 1) for rank in range(num_ranks)]
    assert len({each.parts for each in found}) == 1
    placed = [place for each in found for place in each.places if place is not None]
    assert sorted(placed) == [place for place, length in enumerate(lengths) if length]
    for part in found[0].parts:
        assert part.shape.num_tokens <= rows * 1024
        assert part.num_micro_batches <= own.batch_of(part.shape).num_micro_batches(own.mesh)
    room = [part.shape.length for part in found[0].parts for _ in range(part.num_rows)]
    for each in found:
        assert all(x is None or lengths[x] <= most for x, most in zip(each.places, room, strict=True))


def test_a_length_is_rounded_up_by_a_quarter_at_most_and_suits_the_axes():
    batch = BatchShape(1, 1, 10_000)
    assert all(x <= rounded_length(x, batch, Mesh()) <= 1.25 * x for x in range(256, 10_001))
    assert rounded_length(100, batch, Mesh(cp=3, tp=2)) == 192
