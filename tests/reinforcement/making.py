"""Small runs that sample, and the update that their rollouts should give."""

import json
import random
import statistics
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.distributed.world import World
from hyperlaunch.nn.logits import logits_in
from hyperlaunch.run_folder.checkpoint.find import open_together
from hyperlaunch.tasks.build import model_of
from hyperlaunch.train.preflight import preflight
from hyperlaunch.verify.plain_step import PlainStep
from tests.models.hub_folders import save_random
from tests.objectives.pair_files import save

REWARDS = "tests.reinforcement.rewards"
LETTERS, END = "abcdefghij", 10  # Few tokens, so that answers end at many lengths.
VOCABULARY = {"vocab_size": 11, "eos_token_id": END, "bos_token_id": None}
KEYS = "objective.prompts_per_step=4 objective.group_size=4 generation.max_tokens=10 train.seq_len=48"
KEYS += " train.steps=2 optimizer=sgd optimizer.lr=0.1 train.max_grad_norm=null"
KEYS += " inductor.mode=none launch.device=cpu"


def write_prompts(file, count=10, seed=0):
    draw = random.Random(seed)
    texts = ["".join(draw.choices(LETTERS, k=draw.choice([1, 3, 9, 30]))) for _ in range(count)]
    return save(file, [{"prompt": text, "is_flat": n % 4 == 1} for n, text in enumerate(texts)])


def write_tokenizer(folder):
    tokenizer = Tokenizer(models.BPE({letter: n for n, letter in enumerate(LETTERS)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    whole = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<end>")
    whole.save_pretrained(folder)
    return folder


def write_model(folder, family="llama3", **fields):
    save_random(folder, family, **VOCABULARY | fields)
    return write_tokenizer(folder)


def overrides_of(folder, name, *overrides):
    """The model is `folder`/base, and the data `folder`/prompts.jsonl. A later key replaces an earlier."""
    given = " ".join(overrides).split()
    objective = f"objective=grpo objective.rewards=[{REWARDS}.share_of_even]"
    if any(key.startswith("objective=") for key in given):
        objective = ""
    inputs = f"model.pretrained={folder}/base data.path={folder}/prompts.jsonl run.dir={folder / name}"
    keys = dict(key.split("=", 1) for key in (*f"{objective} {KEYS} {inputs}".split(), *given))
    return [f"{key}={value}".replace("{folder}", str(folder)) for key, value in keys.items()]


def job_of(folder, name, *overrides, world_size=1):
    return preflight(Job(compose(overrides_of(folder, name, *overrides))), world_size)


def stored(folder, step):
    lines = Path(folder, "rollouts", f"step-{step}.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def trained_weights(folder, like):
    saved, weights = open_together(folder, World(torch.device("cpu"), 60)), {}
    for name, x in like.items():
        weights[name] = torch.empty(x.shape)
        saved.fill(name, (0,) * x.dim(), weights[name])
    return weights


class Formula:
    """Plain PyTorch on the stored rollouts: one answer at a time, with whole logits, and none left out."""

    def __init__(self, job):
        self.run, self.folder, model = job.recipe, job.folder, model_of(job)
        self.module, self.teacher = model.module, model.objective.teacher
        self.start = PlainStep(model.module, model.objective, {}, (), 0)._state(model.fill, torch.float32)
        self.state = {
            name: x.detach().clone().requires_grad_(x.requires_grad) for name, x in self.start.items()
        }
        self.trained = {name: x for name, x in self.state.items() if x.requires_grad}
        keys = self.run.optimizer
        self.optimizer = torch.optim.SGD(self.trained.values(), keys.lr, keys.momentum, 0, keys.weight_decay)

    def logits(self, row, state, of_teacher=False):
        module, prefix = (self.teacher, "objective.teacher.") if of_teacher else (self.module, "")
        own = {
            name: state[prefix + name] for name, _ in (*module.named_parameters(), *module.named_buffers())
        }
        tokens = torch.tensor([row["prompt_ids"] + row["completion_ids"]])
        tokens = tokens.clamp(max=END) if of_teacher else tokens  # It has no spare rows.
        logits = logits_in(module, torch.func.functional_call(module, own, (tokens,)), tokens.shape)
        return logits[0, len(row["prompt_ids"]) - 1 : -1][[x is not None for x in row["logprobs"]]]

    def logprobs(self, row, state):
        ids = [x for x, own in zip(row["completion_ids"], row["logprobs"], strict=True) if own is not None]
        logprobs = (self.logits(row, state) / self.run.generation.temperature).log_softmax(-1)
        return logprobs[range(len(ids)), ids]

    def advantage(self, row, rows):
        group = [x["reward"] for x in rows if x["group"] == row["group"]]
        deviations = {
            "group": statistics.stdev(group) + 1e-4,
            "step": statistics.stdev(x["reward"] for x in rows) + 1e-4,
            "none": 1,
        }
        return (row["reward"] - statistics.mean(group)) / deviations[self.run.objective.scale_rewards]

    def token_losses(self, row, rows, old):
        keys, generation = self.run.objective, self.run.generation
        if keys.on_policy:
            logits = self.logits(row, self.state), self.logits(row, self.state, of_teacher=True)
            own, target = ((x[:, : END + 1] / keys.temperature).log_softmax(-1) for x in logits)
            first, second = (own, target) if keys.divergence == "reverse" else (target, own)
            return (first.exp() * (first - second)).sum(-1) * keys.temperature**2
        logprobs, advantage = self.logprobs(row, self.state), self.advantage(row, rows)
        ratio = (logprobs - old).exp()
        losses = -torch.minimum(
            ratio * advantage, ratio.clamp(1 - keys.clip_low, 1 + keys.clip_high) * advantage
        )
        if generation.ahead:
            sampled = torch.tensor([x for x in row["logprobs"] if x is not None])
            losses = losses * (old - sampled).exp().clamp(max=generation.max_correction)
        difference = self.logprobs(row, self.start).detach() - logprobs
        return losses + keys.kl_weight * ratio * (difference.exp() - difference - 1)

    def step(self, number):
        """Returns the loss of its last update."""
        keys, rows = self.run.objective, stored(self.folder, number)
        counted = [row for row in rows if keys.cut_off == "keep" or not row["is_cut_off"]]
        olds = [self.logprobs(row, self.state).detach() for row in counted]
        for _ in range(keys.updates_per_step):
            losses = [self.token_losses(row, rows, old) for row, old in zip(counted, olds, strict=True)]
            loss = {
                "step": torch.cat(losses).mean(),
                "answer": sum(x.mean() for x in losses) / len(rows),
                "max_tokens": torch.cat(losses).sum() / len(rows) / self.run.generation.max_tokens,
            }[keys.normalize]
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
        return loss.item()

    def error(self, weights):
        """That of the worst tensor, as a share of its update. An update of mere rounding has a floor."""
        updates = {name: (x - self.start[name]).norm().item() for name, x in self.trained.items()}
        assert max(updates.values()) > 1e-3, "nothing was learned"
        floor = 1e-2 * max(updates.values())
        return max(
            (weights[name] - x).norm().item() / max(updates[name], floor) for name, x in self.trained.items()
        )


def assert_follows_the_formula(job):
    formula = Formula(job)
    for line in (job.folder / "metrics.jsonl").read_text().splitlines():
        row = json.loads(line)
        assert abs(formula.step(row["step"]) - row["loss"]) < 1e-4, row
    error = formula.error(trained_weights(job.folder, formula.trained))
    print(f"{job.folder.name}: {error:.1e} of the update")
    assert error < 1e-3
