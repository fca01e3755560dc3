# Fine-tune Llama 3.1 8B Instruct with LoRA beside weights of 4 bits, on one small card or several.
# See what it needs first: hyperlaunch plan +recipe=llama8b_qlora hardware=rtx4090
defaults:
  - llama8b_lora  # the model, the adapters and the example chats: name your own with data.path

model:
  quantize: nf4

train:
  seq_len: 2048

fsdp:
  reshard_after_forward: true

recompute:
  policy: full
  slice_tokens: 16384  # for long sequences

offload:
  activations: true
  optimizer: true

loss:
  chunk_mb: 128
