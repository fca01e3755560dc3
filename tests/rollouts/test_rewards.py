import re
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from hyperlaunch import rewards
from hyperlaunch.errors import HyperlaunchError, InputError
from hyperlaunch.rollouts.metrics import rollout_metrics
from hyperlaunch.rollouts.setup import reward_model_folder
from hyperlaunch.rollouts.worker import BadResult
from tests.data.making import chat, library_ids, write_records, write_tokenizer
from tests.rollouts.making import Scripted, collecting, load, make_job, write_module

RECORDS = [{"prompt": "a", "answer": "a0"}, {"prompt": "b", "answer": "b1", "level": 3}]
ECHO = Scripted(lambda request, number: [*request.prompt_ids, *str(number).encode()])


def job_with(tmp_path, source, names, records=RECORDS, keys=None, **objective):
    module = write_module(tmp_path, source)
    targets = tuple(name if "." in name else f"{module}.{name}" for name in names)
    file = write_records(tmp_path / "p.jsonl", records)
    return make_job(file, objective={"rewards": targets, **objective}, **keys or {})


@pytest.mark.ranks
def test_functions_get_what_trl_gives_them_and_are_weighted(tmp_path):
    source = """
        import asyncio
        import numpy

        def seen(prompts, completions, completion_ids, trainer_state, log_extra, log_metric, **columns):
            rows = zip(prompts, completions, completion_ids, columns["answer"], columns["level"])
            log_extra("seen", [[*row, trainer_state.global_step] for row in rows])
            log_metric("half", 0.5)
            prompts.clear()
            return numpy.array([1, 2], "float32")

        meeting = asyncio.Barrier(2)

        async def together(prompts, level, scale):
            await meeting.wait()
            return [None if each is None else each * scale for each in level]
    """
    names = ["seen", "together", "hyperlaunch.rewards.exact_match"]
    job = job_with(
        tmp_path,
        source,
        names,
        reward_weights=(1, 0.5, 10),
        reward_args={"together.scale": 2, "together": {"scale": 7}},
    )
    with collecting(job, ECHO) as collector:
        rollouts = collector.collect(5, [0, 1], 4)
    assert [x.logged["seen"] for x in rollouts[::3]] == [
        ["a", "a0", [97, 48], "a0", None, 4],
        ["b", "b1", [98, 49], "b1", 3, 4],
    ]
    assert rollouts[0].rewards == {"seen": 1, "together": None, "exact_match": 1}
    assert [x.reward for x in rollouts] == [11, 2, 4, 15]
    assert rollout_metrics(rollouts) == pytest.approx(
        {"reward": 8, "reward_std": 10 / 2**0.5, "equal_groups": 0, "answer_tokens": 2, "cut_off": 0}
        | {"rewards/seen": 1.5, "rewards/together": 6, "rewards/exact_match": 0.5, "logged/half": 0.5}
    )


@pytest.mark.ranks
def test_a_chat_gives_messages_and_no_verdict_gives_no_reward(tmp_path, tokenizer):
    source = """
        def seen(prompts, completions, log_extra):
            log_extra("seen", list(zip(prompts, completions)))
            return [None, True]
    """
    job = job_with(tmp_path, source, ["seen"], [chat("cat?")], {"tokenizer": tokenizer})
    with collecting(job, Scripted(lambda *_: library_ids(tokenizer, " yes<end>"))) as collector:
        first, second = collector.collect(1, [0], 0)
    assert first.logged["seen"] == [chat("cat?")["messages"], [{"role": "assistant", "content": " yes"}]]
    assert (first.reward, second.reward, first.completion) == (None, 1, " yes")


def fault(body, message, is_async=False, slow=True):
    return pytest.param(body, message, is_async, marks=[pytest.mark.slow] * slow, id=f"{body}-{is_async}")


@pytest.mark.ranks
@pytest.mark.parametrize(
    ("body", "message", "is_async"),
    [
        fault("1 / 0", r"raised ZeroDivisionError at .*own_\w+.py:6: division by zero", slow=False),
        fault("1 / 0", r"raised ZeroDivisionError at .*own_\w+.py:6", is_async=True),
        fault("int('https://me:key@host/a?key=1\\x1b')", r"raised ValueError .*'https://host/a\.$"),
        fault("sys.exit()", "raised SystemExit"),
        fault("os._exit(3)", "ended its process, which exited with status 3"),
        fault("[0, float('nan')]", "returned NaN as a reward", slow=False),
        fault("[0, -float('inf')]", "returned -inf as a reward", is_async=True),
        fault("[0, '1']", "returned '1' as a reward"),
        fault("[0]", "returned 1 rewards for 2 answers"),
        fault("1.0", "returned 1.0. Return a list"),
        fault("None", "returned None. Return a list"),
        fault("re.match('(a+)+b', 'a' * 99)", r"has not returned within 2 s. It stands at .*own_\w+.py:6"),
        fault("re.match('(a+)+b', 'a' * 99)", "has not returned within 2 s. It stands at", is_async=True),
        fault("sum(itertools.repeat(0))", "has not returned within 2 s. Fix it, or raise objective.reward_t"),
        fault("time.sleep(999)", "has not returned within 2 s"),
        fault("await asyncio.sleep(999)", "has not returned within 2 s", is_async=True),
    ],
)
def test_a_fault_names_the_function_and_the_record(tmp_path, body, message, is_async):
    source = f"""
        import asyncio, itertools, os, re, sys, time
        {"async " * is_async}def bad(prompts, **_):
            if prompts[0] != "b":
                return [0, 1]
            return {body}
    """
    job = job_with(tmp_path, source, ["bad"], [*RECORDS, RECORDS[0]], reward_timeout_s=2)
    before = psutil.Process().children()
    with collecting(job, ECHO) as collector, ThreadPoolExecutor(1) as thread:
        share = thread.submit(collector.sample, 1, [0, 1, 2], 0).result()
        with pytest.raises(HyperlaunchError, match=rf"p.jsonl:2: the reward own_\w+.bad {message}"):
            collector.share(share)
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("names", "objective", "message"),
    [
        (["goood"], {}, "has no goood. Did you mean good"),
        (["NUMBER"], {}, "is not a function"),
        (["needs"], {}, "needs the column answr, and no record of data.path has it.*Did you mean answer"),
        (["good", "good"], {}, "twice"),
        (["good"], {"reward_weights": (1, 2)}, "objective.reward_weights has 2 entries, for 1"),
        (["good"], {"reward_args": {"god": {}}}, "Did you mean good"),
        (["needs"], {"reward_args": {"needs": {"x": 1}}}, "does not take objective.reward_args.needs"),
        (["hyperlaunch.rewards.matches_pattern"], {}, "needs the column pattern"),
        (
            ["hyperlaunch.rewards.matches_pattern"],
            {"reward_args": {"matches_pattern": {"pattern": "("}}},
            "is no regular expression",
        ),
        ([], {}, "needs a reward"),
    ],
)
def test_what_cannot_work_is_refused_with_the_data(tmp_path, names, objective, message):
    source = """
        NUMBER = 1
        def good(**kwargs): ...
        def needs(completions, answr): ...
    """
    with pytest.raises(InputError, match=message):
        load(job_with(tmp_path, source, names, **objective))


def test_exact_match():
    said = [" 7\n", [{"role": "assistant", "content": "<think>8</think>\n7"}], "b", "77", "", ""]
    assert rewards.exact_match(said, [7, "7", ["a", "b"], "7", "", None]) == [1, 1, 1, 0, None, None]
    assert rewards.exact_match(["7", "nan", "<think>7"], [7.0, float("nan"), 7]) == [1, None, 0]


def test_matches_pattern():
    reasoned = [{"role": "assistant", "content": "7", "reasoning_content": "a\nb"}]
    assert rewards.matches_pattern(["<think>\n</think>7", reasoned, "7"], r"^<think>.*</think>\s*7") == [
        1,
        1,
        0,
    ]
    assert rewards.matches_pattern(["a", "a", "a"], ["a", "b", None]) == [1, 0, None]


@pytest.mark.slow
@pytest.mark.ranks
def test_mathematics_is_graded_from_a_thread_and_survives_a_tower_of_powers(tmp_path):
    pytest.importorskip("math_verify")
    cases = [
        (r"It is $\boxed{0.5}$.", r"\frac{1}{2}", 1),
        ("So she has 1,072 eggs.", "She adds 3 and 4.\n#### 1072", 1),
        (r"\boxed{5^{5^{5^{5^{5}}}}}", "3", 0),
        (r"$\boxed{2x + 2}$", "2(x+1)", 1),
        ("The answer is 8", 7, 0),
        ("The answer is 7", r"Add them, and get $\boxed{7}$.", 1),
        ("7", "", None),
    ]
    records = [{"prompt": said, "answer": answer} for said, answer, _ in cases]
    job = job_with(tmp_path, "", ["hyperlaunch.rewards.math_answer"], records, {"max_tokens": 64})
    with (
        collecting(job, Scripted(lambda request, _: request.prompt_ids)) as collector,
        ThreadPoolExecutor(1) as thread,
    ):
        share = thread.submit(collector.sample, 1, range(len(cases)), 0, num_answers=1).result()
        assert [x.reward for x in collector.share(share)] == [reward for *_, reward in cases]


@pytest.mark.slow
@pytest.mark.ranks
def test_a_reward_model_scores_as_transformers_does(tmp_path):
    import torch
    import transformers

    folder = write_tokenizer(tmp_path / "model", config={"eos_token": "<end>"})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    torch.manual_seed(0)
    config = transformers.LlamaConfig(vocab_size=300, num_labels=1, pad_token_id=2, **sizes)
    model = transformers.LlamaForSequenceClassification(config).eval()
    model.save_pretrained(folder)
    records = [chat("cat?"), {"prompt": "the cat"}]
    job = job_with(
        tmp_path, "", [], records, {"tokenizer": folder}, reward_model=str(folder), reward_weights=(2,)
    )
    with collecting(job, Scripted(lambda *_: library_ids(folder, " sat<end>"))) as collector:
        rollouts = collector.collect(1, [0, 1], 0, num_answers=1)
    texts = ["<start>user\ncat?<end>\n<start>assistant\n sat<end>\n", "the cat sat"]
    expected = [2 * model(torch.tensor([library_ids(folder, text)])).logits.item() for text in texts]
    assert [x.reward for x in rollouts] == pytest.approx(expected, rel=1e-5)

    config.num_labels = 2
    config.save_pretrained(folder)
    with pytest.raises(InputError, match=re.escape("is no model for sequence classification with one label")):
        reward_model_folder(job.recipe.objective)


@pytest.mark.slow
def test_an_encoder_as_a_reward_model_reads_a_chat_as_it_was_trained_to(tmp_path):
    """Its score is read at the token that opens a text, and RoBERTa's first positions belong to no token."""
    import torch
    import transformers
    from tokenizers import Tokenizer, processors

    from hyperlaunch.rollouts.reward_model import RewardModel

    settings = {"eos_token": "<end>", "tokenizer_class": "PreTrainedTokenizerFast"}  # not RoBERTa's marks
    folder = write_tokenizer(tmp_path / "model", config=settings)
    text = "<start>user\ncat?<end>\n<start>assistant\n sat<end>\n"
    ids = [0, *library_ids(folder, text), 0]
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing("<end> $A <end>", special_tokens=[("<end>", 0)])
    tokenizer.save(str(folder / "tokenizer.json"))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": 300, "max_position_embeddings": len(ids) + 3}
    torch.manual_seed(0)
    config = transformers.RobertaConfig(num_labels=1, pad_token_id=2, initializer_range=0.5, **sizes)
    model = transformers.RobertaForSequenceClassification(config).eval()
    model.save_pretrained(folder)

    def score(answer):
        prompt, completion = {"role": "user", "content": "cat?"}, {"role": "assistant", "content": answer}
        return RewardModel(str(folder), "cpu")([[prompt]], [[completion]])

    assert score(" sat") == pytest.approx([model(torch.tensor([ids])).logits.item()], rel=1e-5)
    with pytest.raises(BadResult, match=f"takes {len(ids)} tokens"):
        score(" sat!")
