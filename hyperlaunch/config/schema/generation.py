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
    cache_gib: float | None = key(
        None,
        "Without a server, a rank samples as many answers at once as fit into this memory. null: a quarter "
        "of a GPU's, or 2 on CPUs.",
        above=0,
        on_resume=OnResume.MENTION,
    )
    ahead: bool = key(
        False, "The server samples the next step's answers while this step trains, so one update behind."
    )
    max_correction: float = key(
        2.0, "With ahead, a token counts by its ratio to the sampler's probability, up to this.", minimum=1
    )
    max_gap: float | None = key(
        None,
        "Stop if the sampler's log-probabilities differ from the trainer's by more, in the mean over a step. "
        "null: what the precision can explain.",
        above=0,
        on_resume=OnResume.ACCEPT,
    )

    def check(self) -> None:
        if self.server is None:
            self.refuse_unused(["ahead"], "generation.server=null", "Remove it, or name a server")
        else:
            self.refuse_unused(["cache_gib"], "generation.server")
        if not self.ahead:
            self.refuse_unused(["max_correction"], "generation.ahead=false")
