"""The small runs that both the rehearsal and the check on a real card go through."""

from typing import NamedTuple

SMALL = [
    *("model.dim=256", "model.num_layers=4"),
    *("train.seq_len=256", "train.global_batch_size=4", "train.micro_batch_size=1", "launch.device=cuda"),
]
CHATS = "data.path=examples/chat.jsonl"  # packed
PAIRS = "objective=dpo data.path=examples/pairs.jsonl"
TREES = "data.path=tests/trees/questions.jsonl"  # on notes, under one system prompt
EXPERTS = "model.num_experts=8 model.expert_dim=128 model.router=sigmoid model.num_shared_experts=1"
BALANCED = f"{EXPERTS} moe.aux_loss_weight=0.01 moe.z_loss_weight=0.001 moe.bias_rate=0.001"
OFFLOADS = "offload.optimizer=true offload.activations=true offload.weights=true"
GRAPHS = "inductor.cuda_graphs=true"
EAGER = "engine=eager"
HYBRID = "model._target_=tests.recurrent.hybrids.OwnHybrid +model.args.heads=2 +model.args.groups=1"


def attending_by(way):
    model = "model._target_=tests.attention_models.Transformer +model.args.width=64 +model.args.max_len=256"
    return f"{model} +model.args.way={way} {CHATS}"


class Layout(NamedTuple):
    num_ranks: int
    keys: str

    @property
    def overrides(self):
        is_custom = "model._target_" in self.keys
        return [*(key for key in SMALL if not (is_custom and key.startswith("model."))), *self.keys.split()]


ON_ONE_RANK = {
    "uncompiled": Layout(1, "inductor.mode=none"),
    "compiled": Layout(1, "model.vocab_size=50257"),
    "packed": Layout(1, f"{CHATS} train.micro_batch_size=2 recompute.policy=selective"),
    "replayed": Layout(1, f"{CHATS} {GRAPHS}"),
    "flex": Layout(1, attending_by("flex")),  # a sliding window and a soft cap
    "flex_table": Layout(1, attending_by("flex_table")),
    "flex_dropout": Layout(1, attending_by("dropout")),
    "experts": Layout(1, f"{BALANCED} {GRAPHS}"),
    "experts_in_triton": Layout(1, f"{EXPERTS} lora.rank=4"),  # a rank that torch's grouped matmul refuses
    "recurrent": Layout(1, f"{HYBRID} {CHATS} {GRAPHS}"),
    "recurrent_pairs": Layout(1, f"{HYBRID} {PAIRS}"),
    "qlora": Layout(1, f"model.quantize=nf4 lora.rank=16 recompute.slice_tokens=128 {CHATS}"),
    "offload": Layout(1, f"{OFFLOADS} optimizer.state_dtype=int8 recompute.policy=full"),
    "offload_replayed": Layout(1, f"{OFFLOADS} optimizer=muon {GRAPHS}"),
    "fp8": Layout(1, f"precision=fp8 optimizer=muon optimizer.state_dtype=bf16 {GRAPHS}"),
    "fp16": Layout(1, "precision=fp16"),
    "eager": Layout(1, f"{EAGER} recompute.policy=selective {CHATS}"),
    "own_optimizer": Layout(1, "optimizer._target_=torch.optim.RMSprop inductor.mode=none"),
}
ON_EACH_AXIS = {
    "fsdp": Layout(2, f"fsdp.reshard_after_forward=true {GRAPHS}"),
    "replicas": Layout(2, f"fsdp.replicas=2 lora.rank=16 {CHATS}"),
    "tp": Layout(2, f"tp.size=2 model.vocab_size=50257 {CHATS}"),
    "tp_rings": Layout(2, "tp.size=2 tp.rings=true train.micro_batch_size=2 recompute.policy=auto"),
    "fsdp_bf16": Layout(2, "fsdp.reduce_dtype=bf16 recompute.policy=auto model.vocab_size=50257"),
    "cp": Layout(2, f"cp.size=2 cp.mode=all_gather train.micro_batch_size=2 {CHATS}"),
    "cp_all_to_all": Layout(2, "cp.size=2 cp.mode=all_to_all"),
    "cp_ring": Layout(2, f"cp.size=2 cp.mode=ring {CHATS}"),
    "cp_trees": Layout(2, f"cp.size=2 cp.mode=ring {TREES}"),
    "cp_halo": Layout(2, f"cp.size=2 {attending_by('window')}"),
    "cp_permutes": Layout(2, "cp.size=2 model.kind=shift"),
    "cp_recurrent": Layout(2, f"cp.size=2 {HYBRID} {CHATS}"),
    "ep": Layout(2, f"{BALANCED} ep.size=2 ep.mode=all_gather lora.rank=8 {CHATS}"),
    "ep_all_to_all": Layout(
        2, f"{BALANCED} ep.size=2 ep.mode=all_to_all model.kv_rank=64 model.num_kv_heads=4"
    ),
    "fsdp_fp8": Layout(2, "precision=fp8 optimizer=muon fsdp.reshard_after_forward=true"),
    "fsdp_fp16": Layout(2, "precision=fp16 fsdp.reshard_after_forward=true"),
    "fsdp_eager": Layout(2, f"{EAGER} fsdp.reshard_after_forward=true"),
    "fsdp_offload": Layout(2, f"{OFFLOADS} model.quantize=int8 lora.rank=16"),
    "dpo": Layout(2, f"{PAIRS} tp.size=2 model.vocab_size=50257 loss.chunk_mb=16"),
    "reward": Layout(2, "objective=reward data.path=examples/pairs.jsonl tp.size=2 lora.rank=16"),
    "gpipe": Layout(2, "pp.stages=2 pp.schedule=gpipe"),
    "1f1b": Layout(2, f"pp.stages=2 pp.schedule=1f1b model.tie_embeddings=true {CHATS}"),
    "interleaved": Layout(2, "pp.stages=2 pp.schedule=interleaved pp.chunks=2 recompute.policy=full"),
    "zero_bubble": Layout(2, "pp.stages=2 pp.schedule=zero_bubble"),
    "pp_fp16": Layout(2, "precision=fp16 pp.stages=2"),
}
LAYOUTS = ON_ONE_RANK | ON_EACH_AXIS
