"""`python -m benchmarks.harness.roofline_rank FILE KIND RANKS [packed] OVERRIDES...`, for `roofline`."""

import json
import os
import sys
from pathlib import Path
from unittest.mock import patch

import torch

from benchmarks.harness.answer_steps import StepOnAnswers
from benchmarks.harness.contenders import BUILDERS, Contender, lone_rank
from benchmarks.harness.hybrid_rival import with_peft
from benchmarks.harness.launches import recording
from benchmarks.harness.tree_steps import StepsOnData
from hyperlaunch.distributed.device import claim
from hyperlaunch.models.built import BuiltModel
from tests.gpu.one_rank import join_alone

BUILDERS |= {"peft": with_peft, "data": StepsOnData, "answers": StepOnAnswers}


def main(file: str, kind: str, num_ranks: str, *keys: str) -> None:
    options = {"packed": True} if "packed" in keys else {}
    options |= {} if kind in ("ours", "data", "answers") else {"compiled": True}
    num_steps = 16 if "packed" in keys or kind == "data" else 1  # since each has other documents
    device = claim("cuda", 0)
    join_alone("nccl", 0, int(num_ranks))
    with patch.object(BuiltModel, "fill", lambda *_: None):  # Nothing here reads the weights.
        contender = Contender(kind, kind, tuple(key for key in keys if key != "packed"), options)
        train = contender.build(lone_rank(device, "nccl", int(num_ranks)))
    train(0)
    launches = []
    for index in range(1, 1 + num_steps):
        with recording() as own:
            train(index)
        flops = train.flops_of_a_product(index) if kind in ("data", "answers") else 0
        launches += [x._replace(flops=x.flops * flops) if x.kind == "flex" else x for x in own]
    found = {"launches": launches, "num_steps": num_steps, "peak_bytes": torch.cuda.max_memory_allocated()}
    found |= {name: getattr(train, name, None) for name in ("num_sequences", "model_flops")}
    Path(file).write_text(json.dumps(found))
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
