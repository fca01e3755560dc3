"""Translate LoRA: its size, and what it adapts."""

from hyperlaunch.axolotl.draft import Draft
from hyperlaunch.axolotl.source import AxolotlSection
from hyperlaunch.config.schema.model import LINEAR_LAYERS


def translate_adapter(source: AxolotlSection, draft: Draft) -> None:
    adapter = source.get("adapter", str)
    if adapter is None:
        source.skip(*(name for name in source.values if name.startswith(("lora_", "peft_"))))
        return
    if adapter not in ("lora", "qlora"):
        source.drop("adapter", "The recipe trains plain LoRA.")
    if source.get("load_in_4bit", bool) or adapter == "qlora":
        draft.set("model.quantize", "nf4")
    elif source.get("load_in_8bit", bool):
        draft.set("model.quantize", "int8")
    rank, earlier_adapter = draft.copy("lora.rank"), draft.copy("lora.init_from")
    if not rank and not earlier_adapter:
        raise source.origin("adapter").error("adapter needs lora_r. Add a rank, such as `lora_r: 16`.")
    for key in ("lora.alpha", "lora.dropout", "lora.rank_stabilized", "lora.also_train"):
        draft.copy(key)
    _translate_targets(source, draft)


def _translate_targets(source: AxolotlSection, draft: Draft) -> None:
    """Our default would adapt a mixture's experts too, which axolotl does only where they are named."""
    if "lora.init_from" in draft.values:  # The adapter's own settings decide, there as here.
        source.skip("lora_target_modules", "lora_target_linear", "lora_target_parameters")
        return
    targets = [*_module_targets(source), *_parameter_targets(source)]
    if not targets:
        draft.remark("With no targets named, every linear layer of the blocks is adapted. PEFT takes fewer.")
    draft.set("lora.targets", targets or [LINEAR_LAYERS])


def _module_targets(source: AxolotlSection) -> list[str]:
    names = source.get("lora_target_modules", tuple[str, ...], ())
    all_linear = source.get("lora_target_linear", bool) or names == ("all-linear",)
    if not all_linear and not all(name.replace(".", "_").isidentifier() for name in names):
        source.drop("lora_target_modules", "All linear layers are adapted. lora.targets takes globs.")
        return [LINEAR_LAYERS]
    outside = [name for name in names if "embed" in name or (all_linear and name == "lm_head")]
    if outside:
        source.drop("lora_target_modules", f"Left out: {', '.join(outside)}. Use lora.also_train for them.")
    return [LINEAR_LAYERS] if all_linear else [name for name in names if name not in outside]


def _parameter_targets(source: AxolotlSection) -> list[str]:
    names = source.get("lora_target_parameters", tuple[str, ...], ())
    return [name.removesuffix(".weight") for name in names]
