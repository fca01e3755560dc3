"""The names that `transformers` gives to tensors in memory and in files, which differ for some families.

This is the one place that imports the library's conversion code.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from hyperlaunch.errors import InputError
from hyperlaunch.models.pretrained import pieces
from hyperlaunch.models.pretrained.expert_stacks import find_stacks
from hyperlaunch.models.pretrained.pieces import Pieces


def names_in_module(model: Any, stored_names: Iterable[str]) -> dict[str, str]:
    """For each tensor in the files, the name that `from_pretrained` would load it under."""
    return {stored: name for stored, name, _, _ in _conversions(model, stored_names)}


def tensors_to_read(model: Any, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, str]:
    """As `names_in_module`. A tensor that the library joins, splits or transposes is named by its pieces."""
    names, state = dict[str, str](), model.state_dict()
    groups: dict[tuple[str, Any], list[tuple[int, str]]] = defaultdict(list)
    for stored, name, converter, place in _conversions(model, shapes):
        if converter is None or name not in state:
            names[stored] = name
        else:
            groups[name, converter].append((place, stored))
    for (name, converter), group in groups.items():
        sources = [stored for _, stored in sorted(group, key=lambda each: each[0])]
        targets = [name.replace(converter.target_patterns[0], each) for each in converter.target_patterns]
        wanted = [tuple(state[each].shape) for each in targets if each in state]
        given = [pieces.all_of(stored, shapes[stored]) for stored in sources]
        results: list[Pieces] | None = given
        for operation in converter.operations:
            results = results and _converted(operation, results, wanted)
        if results == given or (results is None and sources == [name]):
            names[sources[0]] = name
        elif results is None or len(results) != len(targets):
            raise InputError(
                f"model.pretrained: transformers converts {sources[0]} while it loads, in a way that cannot "
                "be read in parts. Check that the config and the weights belong together, or save the model "
                "again with save_pretrained(folder, save_original_format=False)."
            )
        else:
            names |= dict(zip(map(pieces.name_of, results), targets, strict=True))
    return names


def _conversions(model: Any, stored_names: Iterable[str]) -> Iterator[tuple[str, str, Any, int]]:
    """Each stored name, its name in the model, its converter or None, and its place among the sources."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings: list[Any] = [each for each in conversions if not isinstance(each, WeightConverter)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    by_pattern = {pattern: (x, place) for x in converters for place, pattern in enumerate(x.source_patterns)}
    for stored in sorted(stored_names, key=dot_natural_key):  # Some renamings depend on the ones before.
        name, pattern = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if stored in state and name not in state:
            name, pattern = stored, None
        converter, place = by_pattern.get(pattern or "", (None, 0))
        yield stored, name, converter, place


def _converted(operation: Any, tensors: list[Pieces], wanted: list[tuple[int, ...]]) -> list[Pieces] | None:
    """What one of the library's operations gives, for results of the shapes `wanted`. None if unknown."""
    kind, shape = type(operation).__name__, pieces.shape_of(tensors[0])
    if kind == "Concatenate":
        others = {tuple(np.delete(pieces.shape_of(each), operation.dim)) for each in tensors}
        return [pieces.joined(tensors, operation.dim)] if len(others) == 1 else None
    if len(tensors) > 1:
        return None
    if kind in ("Chunk", "Split"):
        sizes = [each[operation.dim] for each in wanted]
        fits = sum(sizes) == shape[operation.dim] and (kind == "Split" or len(set(sizes)) == 1)
        return pieces.split(tensors[0], sizes, operation.dim) if fits else None
    if kind == "Transpose":
        is_done = getattr(operation, "check_dims", False) and [shape] == wanted
        return tensors if is_done else [pieces.transposed(tensors[0], operation.dim0, operation.dim1)]
    if kind == "Interleave" and not operation.inverse and len(tensors[0]) == 1:
        return [pieces.evens_then_odds(tensors[0][0], operation.dim)]
    return None


def names_in_files(model: Any, names: Iterable[str]) -> dict[str, str]:
    """The names that `save_pretrained` would write. Where it would fuse or split tensors, the model's own."""
    from transformers.core_model_loading import revert_weight_conversion

    state = model.state_dict()
    tensors = {name: state[name] for name in names}
    stored = {id(tensor): name for name, tensor in revert_weight_conversion(model, dict(tensors)).items()}
    if stored.keys() != set(map(id, tensors.values())):
        return {name: name for name in tensors}
    return {name: stored[id(tensor)] for name, tensor in tensors.items()}


def parts_in_files(model: Any, stack: str) -> list[list[str]] | None:
    """The names of each expert's matrices, if `save_pretrained` would write the stack as those."""
    from transformers.core_model_loading import revert_weight_conversion

    written = revert_weight_conversion(model, {stack: model.get_parameter(stack).detach()})
    return next(iter(find_stacks({name: tuple(x.shape) for name, x in written.items()}).values()), None)


def is_ignored(model: Any, name: str) -> bool:
    """Whether the class says that it has no use for this tensor, such as a head for speculative decoding."""
    config, layer = model.config.get_text_config(), re.search(r"\.layers\.(\d+)\.", name)
    num_further = getattr(config, "num_nextn_predict_layers", 0)
    if layer and num_further and 0 <= int(layer[1]) - config.num_hidden_layers < num_further:
        return True
    return any(re.search(pattern, name) for pattern in model._keys_to_ignore_on_load_unexpected or ())
