"""The names that `transformers` gives to tensors in memory and in files, which differ for some families.

This is the one place that imports the library's conversion code.
"""

import re
from collections.abc import Iterable
from typing import Any

from hyperlaunch.errors import InputError
from hyperlaunch.models.pretrained.expert_stacks import find_stacks


def names_in_module(model: Any, stored_names: Iterable[str]) -> dict[str, str]:
    """For each tensor in the files, the name that `from_pretrained` would load it under."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, dot_natural_key, rename_source_key

    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings: list[Any] = [each for each in conversions if not isinstance(each, WeightConverter)]
    converters = [each for each in conversions if isinstance(each, WeightConverter)]
    names = {}
    for stored in sorted(stored_names, key=dot_natural_key):  # Some renamings depend on the ones before.
        name, converter = rename_source_key(stored, renamings, converters, model.base_model_prefix, state)
        if stored in state and name not in state:
            name = stored
        elif converter is not None and name in state and stored not in state:
            raise InputError(
                f"model.pretrained: transformers fuses or splits {stored} while it loads, and only tensors "
                "that are stored as the model holds them can be read in parts. Save the model again with "
                "save_pretrained(folder, save_original_format=False)."
            )
        names[stored] = name
    return names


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
