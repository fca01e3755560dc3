"""The reference of `rounding.py`: a run's batches and rates, trained by PEFT on bitsandbytes' NF4 values."""

from pathlib import Path

import peft
import torch
import torch.nn.functional as F
import transformers
from huggingface_hub import hf_hub_download

from hyperlaunch.config.compose import compose
from hyperlaunch.config.job import Job
from hyperlaunch.data.samples import Samples
from hyperlaunch.optim.schedule import learning_rate
from hyperlaunch.tasks.build import build_task


def held_out_loss(keys: str) -> float:
    """For a run with one sequence in a step."""
    run = compose(keys.split())
    in_nf4 = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    base = transformers.AutoModelForCausalLM.from_pretrained(
        run.model.pretrained, quantization_config=in_nf4, dtype=torch.float32, device_map="cpu"
    ).dequantize(torch.float32)  # Its own matmul is slow on CPUs.
    job, folder = Job(run), Path(hf_hub_download(run.model.pretrained, "config.json")).parent
    data = build_task(job.task).load_data(job.data, folder, base.config.vocab_size)
    torch.manual_seed(0)
    adapter = peft.LoraConfig(
        r=run.lora.rank, lora_alpha=run.lora.alpha_or_default, target_modules="all-linear"
    )
    model = peft.get_peft_model(base, adapter)
    trained = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(trained, betas=run.optimizer.betas, weight_decay=run.optimizer.weight_decay)

    def loss_of(samples: Samples, indices: range) -> torch.Tensor:
        batch = {name: torch.from_numpy(x).long() for name, x in samples.arrays(indices).items()}
        logits = model(batch["tokens"], position_ids=batch["positions"], use_cache=False).logits
        return F.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten())

    for step in range(run.train.steps):
        optimizer.param_groups[0]["lr"] = learning_rate(
            step + 1, run.optimizer.lr, run.lr_schedule, run.train.steps
        )
        loss_of(data.train, range(step, step + 1)).backward()
        torch.nn.utils.clip_grad_norm_(trained, run.train.max_grad_norm)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        return loss_of(data.eval, range(run.eval.max_samples)).item()
