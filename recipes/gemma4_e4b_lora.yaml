# Fine-tune Gemma 4 E4B on chats with LoRA, on one card of 24 GB or on several. `export` merges it.
# It needs: pip install 'hyperlaunch[transformers]'
defaults:
  - llama8b_lora  # the adapters and the example chats: name your own with data.path

model:
  pretrained: google/gemma-4-E4B-it
