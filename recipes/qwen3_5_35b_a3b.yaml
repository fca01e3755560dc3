# Fine-tune all of Qwen3.5-35B-A3B's text model on chats, on one node of 8 GPUs, which share out the 256 experts.
# It needs: pip install 'hyperlaunch[transformers,fla]'
defaults:
  - llama8b_sft  # the schedule and the example chats: name your own with data.path

model:
  pretrained: Qwen/Qwen3.5-35B-A3B

train:
  seq_len: 8192
  global_batch_size: 8

ep:
  size: 8

moe:
  aux_loss_weight: 0.001

optimizer:
  state_dtype: int8  # In fp32, weights, gradients and moments would fill the cards.
