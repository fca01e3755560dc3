# Fine-tune gpt-oss-20b on chats with LoRA, on one card of 80 GB or on several. `export` merges it.
# It needs: pip install 'hyperlaunch[transformers]'
defaults:
  - llama8b_lora  # the adapters and the example chats: name your own with data.path

model:
  pretrained: openai/gpt-oss-20b  # Its experts are stored in MXFP4, and expanded to bf16 as they are read.
