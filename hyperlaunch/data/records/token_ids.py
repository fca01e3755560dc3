"""Records that are tokenized already, as the trainers of `transformers` and TRL take them."""

from typing import Any

import numpy as np

from hyperlaunch.data.records.fields import BadRecord, is_empty, parsed, shown

MASK_FIELDS = ("completion_mask", "assistant_masks", "loss_mask")
"""Each holds 0 for the tokens that the loss leaves out."""
PADDING_FIELD = "attention_mask"

_IGNORED = -100


def read_token_ids(
    record: dict, ids_field: str, labels_field: str
) -> tuple[np.ndarray, list[tuple[int, int]] | None]:
    """The tokens without padding, and the stretches of them that count. None: all do."""
    ids = _numbers(record[ids_field], ids_field)
    if len(ids) and not 0 <= ids.min() <= ids.max() < 1 << 32:
        raise BadRecord(f"{ids_field} holds a number that is no token. Store the tokens alone, from 0 up.")

    def beside(name: str) -> np.ndarray | None:
        if is_empty(record.get(name)):
            return None
        numbers = _numbers(record[name], name)
        if len(numbers) != len(ids):
            raise BadRecord(
                f"{name} has {len(numbers)} entries, and {ids_field} has {len(ids)}. Give one for each token."
            )
        return numbers

    if labels_field != "labels" and labels_field not in record:
        raise BadRecord(f"the record has no field {labels_field}. Check data.fields.labels.")
    counts = np.ones(len(ids), bool)
    if (labels := beside(labels_field)) is not None:
        counts = labels != _IGNORED
        if len(differing := np.flatnonzero(counts & (labels != ids))):
            at = differing[0]
            raise BadRecord(
                f"{labels_field}[{at}] is {labels[at]}, and {ids_field}[{at}] is {ids[at]}. Labels are not "
                "shifted: each must be the token at its own place, or -100."
            )
    for name in MASK_FIELDS:
        if (mask := beside(name)) is not None:
            counts &= mask != 0
    if (is_token := beside(PADDING_FIELD)) is not None:
        ids, counts = ids[is_token != 0], counts[is_token != 0]
    if counts[1:].all():  # The first token is nobody's label.
        return ids, None
    edges = np.flatnonzero(np.diff(counts, prepend=False, append=False)).tolist()
    return ids, list(zip(edges[::2], edges[1::2], strict=True))


def _numbers(value: Any, name: str) -> np.ndarray:
    value = parsed(value)
    if not isinstance(value, list):
        problem = f"is {shown(value)}"
    elif set(map(type, value)) - {int, bool}:
        problem = f"holds {shown(next(item for item in value if type(item) not in (int, bool)))}"
    else:
        try:
            return np.array(value, np.int64)
        except OverflowError:
            problem = "holds a number that is too large"
    raise BadRecord(f"{name} {problem}. Write it as a list of whole numbers, such as [5, 17, 2].")
