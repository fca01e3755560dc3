model: {_target_: classifier.network}
objective: {_target_: classifier.classify}
data: {_target_: classifier.Pictures, eval_fraction: 0.1}
train: {epochs: 2, global_batch_size: 32, micro_batch_size: 16}
optimizer: {lr: 1e-2}
launch: {nproc_per_node: 2}
