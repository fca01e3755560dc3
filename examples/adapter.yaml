model:
  pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
lora:
  rank: 8
data:
  path: pirate.csv  # with the columns prompt and completion
  fields: {as_chat: true}
  eval_fraction: 0.1
train: {epochs: 2, global_batch_size: 2}
optimizer: {lr: 1e-3}
checkpoint: {keep_best: true}
