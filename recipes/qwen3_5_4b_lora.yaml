# Fine-tune Qwen3.5-4B on chats with LoRA, on one card of 24 GB or on several. `export` merges it.
# It needs: pip install 'hyperlaunch[transformers,fla]'
defaults:
  - llama8b_lora  # the adapters and the example chats: name your own with data.path

model:
  pretrained: Qwen/Qwen3.5-4B

train:
  seq_len: 8192
  global_batch_size: 8
