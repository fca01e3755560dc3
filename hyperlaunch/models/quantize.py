"""Choose the weights that `model.quantize` holds in few bits."""

from collections import Counter

from torch import nn

from hyperlaunch.errors import InputError
from hyperlaunch.models.lora import is_conv1d
from hyperlaunch.nn.experts.stacked import expert_stacks


def mark_quantized(model: nn.Module, kind: str) -> str:
    """Mark the frozen matrices of the blocks' linear layers and experts. Returns a line for the user."""
    linears = (path for path, x in model.named_modules() if isinstance(x, nn.Linear) or is_conv1d(x))
    names = [f"{path}.weight" for path in linears if any(map(str.isdigit, path.split(".")))]
    names += expert_stacks(model)
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    frozen = [x for x in map(model.get_parameter, names) if not x.requires_grad and uses[id(x)] == 1]
    if not frozen:
        raise InputError(
            f"model.quantize={kind} is for the frozen matrices of the model's blocks, and it has none: "
            "quantized weights cannot train. Add lora.rank=16, or use model.quantize=null."
        )
    for weight in frozen:
        weight.quantize = kind  # type: ignore[attr-defined]
    return (
        f"{sum(x.numel() for x in frozen):,} frozen parameters, in {len(frozen)} tensors, are held as {kind}."
    )
