import re
from pathlib import Path

import pytest
import yaml

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.config.other_tools import NAMES
from hyperlaunch.config.schema.table import KEYS
from hyperlaunch.data.sources.find import find_sources

LORA = """\
base_model: team/small-instruct
model_type: LlamaForCausalLM
load_in_8bit: true
load_in_4bit: false
chat_template: chatml
datasets:
  - path: team/talks
    type: chat_template
    name: english
    split: train[:20%]
    field_messages: turns
    message_property_mappings: {role: speaker, content: words}
    roles_to_train: [assistant, user]
dataset_prepared_path:
val_set_size: 0.05
output_dir: ./outputs/first
sequence_len: 1024
sample_packing: true
adapter: lora
lora_r: 8
lora_alpha: 24
lora_dropout: 0.1
lora_target_linear: true
lora_modules_to_save: [embed_tokens]
tokens: ["<|think|>"]
special_tokens:
  pad_token: <|pad|>
  eos_token: <|end|>
gradient_accumulation_steps: 4
micro_batch_size: 3
num_epochs: 2
optimizer: paged_adamw_8bit
learning_rate: 2e-4
weight_decay: 0.01
warmup_ratio: 0.1
evals_per_epoch: 4
saves_per_epoch: 2
early_stopping_patience: 3
gradient_checkpointing: true
flash_attention: true
neftune_noise_alpha: 5
comet_api_key: not-for-print
"""
LEAST = {
    "base_model": "team/small",
    "learning_rate": 1e-5,
    "datasets": [{"path": "a.jsonl", "type": "completion"}],
}


@pytest.fixture
def translate(call):
    """Give the translated run, the keys that were reported as left out, and all that was printed."""

    def translate(recipe, *flags, to="mine.yaml"):
        Path("ax.yml").write_text(recipe if isinstance(recipe, str) else yaml.safe_dump(LEAST | recipe))
        Path(to).unlink(missing_ok=True)
        printed = call("init", "--from", "ax.yml", to, *flags)
        return compose([f"+recipe={to}"]), re.findall(r"^  line \d+, (\S+): ", printed, re.MULTILINE), printed

    return translate


def value_of(run, key):
    for name in key.split("."):
        run = getattr(run if hasattr(run, name) else run.pass_config, name)
    return run


def test_a_lora_recipe_and_what_it_leaves_behind(translate, tmp_path):
    run, dropped, printed = translate(LORA)
    expected = {
        "model.pretrained": "team/small-instruct",
        "run.dir": f"{tmp_path}/outputs/first",
        "data.path": ("team/talks",),
        "data.subset": ("english",),
        "data.split": ("train[:20%]",),
        "data.eval_fraction": 0.05,
        "data.pack": True,
        "data.add_tokens": ("<|think|>",),
        "data.fields.messages": ("turns",),
        "data.fields.role": "speaker",
        "data.fields.content": "words",
        "lora.rank": 8,
        "lora.alpha": 24,
        "lora.dropout": 0.1,
        "lora.targets": ("linear_layers",),
        "lora.also_train": ("embed_tokens",),
        "train.seq_len": 1024,
        "train.micro_batch_size": 3,
        "train.global_batch_size": 12,
        "train.epochs": 2,
        "train.steps": None,
        "optimizer.lr": 2e-4,
        "optimizer.weight_decay": 0.01,
        "lr_schedule.warmup_ratio": 0.1,
        "eval.per_epoch": 4,
        "eval.patience": 3,
        "checkpoint.keep_best": True,
        "checkpoint.per_epoch": 2,
        "recompute.policy": "full",
        "model.quantize": "int8",
        "optimizer.state_dtype": "int8",
    }
    assert {key: value_of(run, key) for key in expected} == expected
    assert [(group.match, group.weight_decay) for group in run.optimizer.groups] == [
        (("norms_and_biases",), 0)
    ]
    assert dropped == [
        *("chat_template", "datasets[0].roles_to_train", "special_tokens.eos_token"),
        *("neftune_noise_alpha", "comet_api_key"),
    ]
    assert "model_type, flash_attention, special_tokens.pad_token" in printed
    written = Path("mine.yaml").read_text()
    assert "#   line 41, neftune_noise_alpha" in written
    assert "not-for-print" not in printed + written


def test_what_is_left_out_takes_axolotls_defaults(translate):
    run, dropped, _ = translate({})
    expected = {
        "run.seed": 42,
        "data.pack": False,
        "train.seq_len": 512,
        "train.global_batch_size": 1,
        "train.epochs": 1,
        "optimizer.betas": (0.9, 0.999),
        "lr_schedule.kind": "cosine",
        "lr_schedule.min_ratio": 0,
        "lr_schedule.warmup_ratio": 0.03,
        "checkpoint.every": 0,
        "checkpoint.keep": 4,
    }
    assert ({key: value_of(run, key) for key in expected}, dropped) == (expected, [])


HUB = {"path": "team/qa", "type": "alpaca"}
PAIRS = {"path": "team/pairs", "type": "chat_template.default"}
HELD_OUT = {"val_set_size": 0.1}
ADAPTER = {"adapter": "lora", "lora_r": 4}
GRPO = {"rl": "grpo", "datasets": [{"path": "a.jsonl"}]}
REWARDS = {"reward_funcs": ["mine.is_right"]}


@pytest.mark.parametrize(
    ("recipe", "expected", "dropped"),
    [
        (
            {"max_steps": 200, "num_epochs": 2, "evals_per_epoch": 2, "save_steps": 0.1, **HELD_OUT},
            {"train.steps": 200, "train.epochs": None, "eval.every": 50, "checkpoint.every": 20},
            [],
        ),
        (
            {"num_epochs": 2, "eval_steps": 0.05, "save_steps": 30, **HELD_OUT},
            {"eval.per_epoch": 10, "eval.every": 0, "checkpoint.per_epoch": 0, "checkpoint.every": 30},
            [],
        ),
        (
            {"val_set_size": 200, "evals_per_epoch": 4, "load_best_model_at_end": True},
            {"data.eval_fraction": 0, "eval.per_epoch": 1, "checkpoint.keep_best": False},
            ["load_best_model_at_end", "val_set_size"],
        ),
        (
            {"lr_scheduler": "constant", "warmup_steps": 10, "optimizer": "sgd", "max_grad_norm": 0},
            {"lr_schedule.warmup_steps": 0, "optimizer.kind": "sgd", "train.max_grad_norm": None},
            [],
        ),
        ({"warmup_steps": 0.1}, {"lr_schedule.warmup_ratio": 0.1}, []),
        (
            {"datasets": [HUB], "test_datasets": [HUB | {"split": "test"}]},
            {
                "data.eval_split": ("test",),
                "data.fields.completion": ("output",),
                "data.fields.as_chat": True,
            },
            [],
        ),
        (
            {"datasets": [HUB | {"data_files": "x.json"}], "test_datasets": [HUB | {"path": "team/other"}]},
            {"data.path": ("team/qa",), "data.eval_split": (), "data.eval_path": ()},
            ["datasets[0].data_files", "test_datasets"],
        ),
        (
            {"datasets": [HUB | {"revision": "v2"}, {"path": "team/b", "type": "oasst"}]},
            {"data.revision": ("v2", "main")},
            ["datasets[1].type"],
        ),
        (
            {"datasets": None, "pretraining_dataset": "team/web", "max_steps": 10000},
            {"data.path": ("team/web",), "data.pack": True, "lr_schedule.warmup_steps": 100},
            [],
        ),
        (
            {**ADAPTER, "adapter": "qlora", "lora_target_modules": ["q_proj", "embed_tokens"]},
            {"lora.rank": 4, "lora.targets": ("q_proj",), "model.quantize": "nf4"},
            ["lora_target_modules"],
        ),
        (
            {**ADAPTER, "lora_target_modules": r"layers\.\d+"},
            {"lora.targets": ("linear_layers",)},
            ["lora_target_modules"],
        ),
        (
            {**ADAPTER, "lora_target_linear": True, "lora_target_parameters": ["mlp.experts.down_proj"]},
            {"lora.targets": ("linear_layers", "mlp.experts.down_proj")},
            [],
        ),
        (
            {
                "rl": "dpo",
                "rl_beta": 0.3,
                "datasets": [PAIRS | {"field_messages": "talk", "field_chosen": "a"}],
            },
            {
                "objective.kind": "dpo",
                "objective.loss": "sigmoid",
                "objective.beta": 0.3,
                "data.fields.prompt": ("talk",),
                "data.fields.chosen": "a",
                "data.fields.as_chat": True,
            },
            [],
        ),
        (
            {"rl": "dpo", "dpo_loss_type": ["ipo", "sft"], "dpo_loss_weights": [1, 0.2], "datasets": [PAIRS]},
            {"objective.loss": "ipo", "objective.cross_entropy_weight": 0.2},
            [],
        ),
        (
            {"rl": "simpo", "simpo_gamma": 0.8, "datasets": [PAIRS | {"type": "chatml.intel"}]},
            {
                "objective.margin": 0.8,
                "objective.cross_entropy_weight": 1,
                "data.fields.prompt": ("question",),
            },
            [],
        ),
        (
            {"rl": "orpo", "orpo_alpha": 0.2, "datasets": [PAIRS | {"type": {"field_prompt": "q"}}]},
            {"objective.loss": "orpo", "objective.beta": 0.2, "data.fields.prompt": ("q",)},
            [],
        ),
        (
            {
                "reward_model": True,
                "model_type": "AutoModelForSequenceClassification",
                "num_labels": 1,
                "center_rewards_coefficient": 0.01,
                "datasets": [PAIRS | {"type": "bradley_terry.chat_template"}],
            },
            {
                "objective.kind": "reward",
                "objective.center_weight": 0.01,
                "data.fields.prompt": ("input",),
                "data.fields.as_chat": True,
            },
            [],
        ),
        (
            {
                **(GRPO | ADAPTER | {"lora_dropout": 0.1, "sequence_len": 100}),
                "micro_batch_size": 4,
                "gradient_accumulation_steps": 6,
                "datasets": [{"path": "team/sums", "type": "mine.transform"}],
                "trl": {
                    "reward_funcs": ["team/judge", "mine.is_right"],
                    "reward_weights": [0.5, 2],
                    "num_generations": 4,
                    "max_completion_length": 28,
                    "beta": 0.04,
                    "epsilon": 0.1,
                    "loss_type": "dr_grpo",
                    "scale_rewards": False,
                    "top_p": 0.9,
                    "top_k": 0,
                    "use_vllm": True,
                    "vllm_server_port": 8001,
                    "mask_truncated_completions": True,
                },
            },
            {
                "objective.kind": "grpo",
                "objective.rewards": ("mine.is_right",),
                "objective.reward_model": "team/judge",
                "objective.reward_weights": (2, 0.5),
                "objective.group_size": 4,
                "objective.kl_weight": 0.04,
                "objective.normalize": "max_tokens",
                "objective.scale_rewards": "none",
                "objective.cut_off": "mask",
                "generation.max_tokens": 28,
                "generation.server": "http://localhost:8001",
                "train.global_batch_size": 6,
                "train.seq_len": 128,
                "lora.dropout": None,
                "data.pack": True,
            },
            ["datasets[0].type", "lora_dropout", "trl.top_p"],
        ),
        (
            GRPO
            | {"max_steps": 100, "save_steps": 10, "trl": REWARDS | {"num_iterations": 2, "epsilon": 0.1}},
            {
                "objective.updates_per_step": 2,
                "objective.clip_low": 0.1,
                "objective.clip_high": 0.1,
                "train.steps": 50,
                "checkpoint.every": 5,
            },
            [],
        ),
        (
            GRPO | {"trl": REWARDS | {"use_vllm": True, "vllm_mode": "colocate"}},
            {"generation.server": None, "generation.max_tokens": 512, "train.global_batch_size": 1},
            ["trl.vllm_mode"],
        ),
        (
            {"expert_parallel_size": 2, "dp_shard_size": 4, "activation_offloading": True, "fp8": True},
            {"ep.size": 2, "train.global_batch_size": 8, "offload.activations": True, "precision": "fp8"},
            [],
        ),
        ({"model_config": {"attention_dropout": 0.1}}, {"model.args": {"attention_dropout": 0.1}}, []),
        ({"shuffle_merged_datasets": False}, {"data.shuffle": True}, ["shuffle_merged_datasets"]),
        ({"lora_r": 4, "bf16": "false"}, {"lora.rank": 0, "precision": "fp32"}, []),
        (
            {"fsdp_config": {"fsdp_offload_params": True, "activation_checkpointing": True}},
            {"fsdp.reshard_after_forward": True, "recompute.policy": "full", "offload.weights": True},
            [],
        ),
        ({"wandb_project": "${a}\n???", "odd\nkey": 1}, {"log.wandb_project": "${a}\n???"}, [r"'odd\nkey'"]),
    ],
)
def test_keys_whose_meaning_differs(recipe, expected, dropped, translate):
    run, reported, _ = translate(recipe)
    assert ({key: value_of(run, key) for key in expected}, reported) == (expected, dropped)


def test_the_global_batch_counts_the_gpus_that_have_their_own_samples(translate):
    batch = {"micro_batch_size": 2, "gradient_accumulation_steps": 3, "context_parallel_size": 2}
    run, _, printed = translate(batch)
    assert run.train.global_batch_size == 6 and "--gpus N" in printed
    assert translate(batch, "--gpus", "8")[0].train.global_batch_size == 24
    assert translate(batch | {"dp_shard_size": 2, "dp_replicate_size": 4})[0].train.global_batch_size == 48


def test_rates_of_their_own(translate):
    rates = {"embedding_lr_scale": 0.5, "lr_groups": [{"name": "q", "modules": ["q_proj"], "lr": 3e-5}]}
    run, dropped, _ = translate(
        ADAPTER | rates | {"lora_modules_to_save": ["lm_head"], "loraplus_lr_ratio": 4}
    )
    groups = [(group.match, group.lr) for group in run.optimizer.groups]
    assert (groups, dropped) == ([(("lm_head",), 5e-6), (("*q_proj*",), 3e-5), (("*lora_b",), 4e-5)], [])


def test_a_key_that_has_a_counterpart_names_it(translate):
    _, dropped, printed = translate({"rl_beta": 0.2, "datasets": [HUB | {"field_chosen": "a"}]})
    assert (
        dropped == ["datasets[0].field_chosen", "rl_beta"] and "Its counterpart is objective.beta" in printed
    )


def test_a_mixtures_experts_are_adapted_only_where_they_are_named(translate, tmp_path):
    from hyperlaunch.models.build import build_model
    from tests.models.hub_folders import save_random

    save_random(tmp_path / "base", "qwen3_moe", num_experts=4, num_experts_per_tok=2, moe_intermediate_size=8)
    recipe = {**ADAPTER, "base_model": "base", "lora_target_linear": True}
    for named, has_experts in (([], False), (["experts.down_proj"], True)):
        model = build_model(
            Job(translate(recipe | {"lora_target_parameters": named})[0]).model, weights=False
        ).module
        trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
        assert sum("self_attn" in name for name in trained) == 2 * 4 * 2
        assert sum("self_attn" not in name for name in trained) == (2 * 2 if has_experts else 0)


def test_each_data_set_gets_its_own_split(translate):
    Path("a.txt").write_text("words")
    text = {"path": "a.txt", "type": "completion", "split": "train[:5%]"}
    run, dropped, _ = translate({"datasets": [text, HUB | {"split": "easy"}, HUB | {"name": "v2"}]})
    from_hub = [(source.hub.subset, source.hub.split) for source in find_sources(run.data)[0][1:]]
    assert (from_hub, dropped) == ([(None, "easy"), ("v2", "train")], ["datasets[0].split"])
    assert len(find_sources(translate({"datasets": [text]})[0].data)[0]) == 1


def test_paths_keep_their_meaning_in_another_folder(translate, tmp_path):
    Path("models/small").mkdir(parents=True)
    files = {"path": "json", "data_files": ["a.jsonl", "/b.jsonl"], "split": "train", "type": "completion"}
    recipe = {"base_model": "models/small", "output_dir": "out", "datasets": [files, HUB]}
    run, dropped, _ = translate(recipe, to="deep/er/mine.yaml")
    assert (run.model.pretrained, run.run.dir) == (f"{tmp_path}/models/small", f"{tmp_path}/out")
    assert (run.data.path, dropped) == ((f"{tmp_path}/a.jsonl", "/b.jsonl", "team/qa"), [])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("2e-4", "fast", "ax.yml:33: learning_rate=fast has the wrong type"),
        ("micro_batch_size: 3", "micro_batch_size: 0", "ax.yml:30: micro_batch_size=0 is too small"),
        ("lora_r: 8", "", "ax.yml:19: adapter needs lora_r"),
        ("- path: team/talks", "- shards: 2", "ax.yml:7: datasets[0].path is missing"),
        ("flash_attention: true", "rl: kto", "ax.yml:40: rl=kto cannot be translated"),
        ("flash_attention: true", "reward_model: true\nrl: dpo", "ax.yml:41: rl and reward_model name two"),
        ("LlamaForCausalLM", "AutoModelForSequenceClassification", "ax.yml:2: model_type names a classifier"),
        ("flash_attention: true", "rl: grpo", "trl.reward_funcs must list the rewards"),
        ("flash_attention: true", "rl: grpo\ntrl: {reward_funcs: [a/b, c/d]}", "at most one reward model"),
        (
            "flash_attention: true",
            "rl: grpo\ntrl: {reward_funcs: [a.b], loss_type: cispo}",
            "ax.yml:41: trl.loss_type=cispo cannot be translated",
        ),
        ("base_model", "model_name_or_path", "ax.yml is a config of TRL"),
        ("flash_attention: true", "rl: dpo\ndpo_loss_type: hinge", "ax.yml:41: dpo_loss_type cannot be"),
        ("base_model", "model", "ax.yml has no base_model"),
        ("lora_dropout: 0.1", "lora_dropout: 1", "lora.dropout=1.0 would drop everything"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(old, new, message, call, tmp_path):
    Path("ax.yml").write_text(LORA.replace(old, new))
    assert message in call("init", "--from", "ax.yml", status=2)
    assert [file.name for file in tmp_path.iterdir()] == ["ax.yml"]


def test_no_file_is_overwritten(call):
    Path("ax.yml").write_text(LORA)
    assert "+recipe=ax_hyperlaunch.yaml" in call("init", "--from", "ax.yml")
    assert "ax_hyperlaunch.yaml exists" in call("init", "--from", "ax.yml", status=2)
    assert "ax.yml exists" in call("init", "--from", "ax.yml", "ax.yml", status=2)
    assert "init --from FILE" in call("+recipe=ax.yml", status=2)
    assert Path("ax.yml").read_text() == LORA


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ("warmup_ratio", "lr_schedule.warmup_ratio"),
        ("optimizer.learning_rate", "optimizer.lr"),
        ("num_epochs", "train.epochs"),
        ("train.num_train_epochs", "train.epochs"),
        ("lora.r", "lora.rank"),
        ("sequence_len", "train.seq_len"),
        ("val_set_size", "data.eval_fraction"),
        ("training.steps", "train.steps"),
        ("checkpoint.interval", "checkpoint.every"),
        ("tensor_parallel_degree", "tp.size"),
    ],
)
def test_another_tools_name_suggests_ours(theirs, ours, call):
    assert call(f"{theirs}=1", status=2) == f"unknown key {theirs}. Did you mean {ours}?\n"


def test_the_manual_has_the_table_of_names():
    page = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    assert set(NAMES) <= set(KEYS)
    for key, tools in NAMES.items():
        cells = (", ".join(f"`{name}`" for name in names.split()) or "-" for names in tools)
        assert f"| `{key}` | {' | '.join(cells)} |" in page


def test_files_in_a_folder_and_the_splits_of_a_saved_one(translate, tmp_path):
    for name in ("data/a.jsonl", "saved/dataset_dict.json"):
        Path(name).parent.mkdir()
        Path(name).touch()
    files = {"path": "data", "data_files": "a.jsonl", "type": "completion"}
    saved = {"path": "saved", "type": "completion"}
    run, dropped, _ = translate({"datasets": [files], "test_datasets": [saved | {"split": "test"}]})
    assert (run.data.path, run.data.eval_path) == ((f"{tmp_path}/data/a.jsonl",), (f"{tmp_path}/saved/test",))
    run, more, _ = translate({"datasets": [saved], "test_datasets": [saved | {"split": "test"}]})
    assert (run.data.eval_split, run.data.eval_path, dropped + more) == (("test",), (), [])
