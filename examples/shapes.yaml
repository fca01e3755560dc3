model:
  pretrained: HuggingFaceTB/SmolVLM-256M-Instruct
lora:
  rank: 8
data:
  # One tile of 256 pixels, in place of up to 17 of 512. That is 16 tokens.
  processor_args: {do_image_splitting: false, max_image_size: {longest_edge: 256}, image_seq_len: 16}
train: {epochs: 2, seq_len: 128, global_batch_size: 2}
optimizer: {lr: 1e-3}
