# Tune all of Llama 3.1 8B Instruct on pairs of answers, on one node of 8 GPUs.
defaults:
  - llama8b_sft  # the model, the batch and the layout

objective: dpo

data:
  # A few example pairs, enough to try the recipe. Name your own records with `chosen` and `rejected` here.
  path: ../examples/pairs.jsonl
  fields: {as_chat: true}

optimizer:
  lr: 5.0e-7
