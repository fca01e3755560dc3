# Fine-tune Gemma 3 4B with LoRA on chats with pictures, on 1, 2, 4 or 8 GPUs. Its tower stays frozen.
defaults:
  - llama8b_lora  # the batch, the rates and the adapter

model:
  pretrained: google/gemma-3-4b-it  # gated: accept its licence and set HF_TOKEN, or name a folder
  train_vision: false  # true gives the tower adapters too

data:
  # A few example chats, enough to try the recipe. Name your own `messages` and `images` here.
  path: ../examples/pictures.jsonl
  pictures: true
