"""The keys that say how a run samples from its model."""

from dataclasses import dataclass

from hyperlaunch.config.schema.keys import OnResume, Section, key


@dataclass(frozen=True)
class GenerationConfig(Section):
    prefix = "generation"
    on_resume = OnResume.REPORT
    max_tokens: int = key(256, "The most tokens of an answer.", minimum=1)
    temperature: float = key(1.0, "The logits are divided by this before a token is drawn.", minimum=0)
    server: str | None = key(
        None,
        "The URL of a vLLM server that samples. null: the run samples by itself.",
        on_resume=OnResume.MENTION,
    )
