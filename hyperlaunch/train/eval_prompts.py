"""Answer `eval.prompts` with the engine's weights."""

from typing import Any

from hyperlaunch.data.eval_prompts import encode_eval_prompts
from hyperlaunch.data.tokenizer import load_tokenizer
from hyperlaunch.data.tokenizer_files import find_tokenizer
from hyperlaunch.launch.ranks.supervisor import Stopped
from hyperlaunch.sampling.build import build_sampler
from hyperlaunch.sampling.outcomes import gather_or_raise
from hyperlaunch.sampling.sampler import Request, Sampler
from hyperlaunch.tasks.task import BaseTask, Launch
from hyperlaunch.user_code.generators import seed_of


class EvalPrompts:
    """It uses the task's sampler, if that has one. Making one is collective, and so is `answer`."""

    def __init__(self, launch: Launch, task: BaseTask) -> None:
        run, model = launch.job.recipe, launch.weights.model
        self._launch, self._task, self._texts = launch, task, run.eval.prompts
        self._tokenizer = load_tokenizer(find_tokenizer(run.data, model.pretrained_dir))
        # The random numbers are the same at every step, so what changes in an answer is the model's doing.
        self._requests = [
            Request(
                ids,
                1,
                min(run.generation.max_tokens, run.train.seq_len - len(ids)),
                run.generation.temperature,
                seed_of(run.run.seed, "eval.prompts", ids),
            )
            for ids in encode_eval_prompts(run, self._tokenizer, launch.data, model.vocab_size)
        ]
        self._own: Sampler | None = None
        if task.sampler() is None:
            with launch.supervisor.busy("starting the sampler"):
                self._own = build_sampler(launch.job, model, launch.engine, launch.data, launch.supervisor)

    def answer(self, step: int) -> list[dict[str, Any]]:
        """The rows of answers.jsonl, on every rank."""
        sampler, world = self._own or self._task.sampler(), self._launch.engine.world
        assert sampler is not None
        ranks = list(sampler.ranks)
        own = [n for n in range(len(self._texts)) if ranks[n % len(ranks)] == world.rank]
        found, error = [], None
        with self._launch.supervisor.busy("answering eval.prompts"):
            sampler.load_weights(step)
            try:
                groups = sampler.sample([self._requests[number] for number in own]) if own else []
                found = [[number, x.ids, x.is_cut_off] for number, (x,) in zip(own, groups, strict=True)]
            except (Exception, Stopped) as raised:
                error = raised
            sampler.release()
            answers = sorted(gather_or_raise(world, found, error))
        return [
            {
                "step": step,
                "prompt": self._texts[number],
                "completion": self._tokenizer.decode(ids),
                "is_cut_off": is_cut_off,
            }
            for number, ids, is_cut_off in answers
        ]

    def close(self) -> None:
        if self._own is not None:
            self._own.close()
