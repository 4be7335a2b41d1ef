# @package _group_
# examples/laptop.sh with Adam, for fairseq-hydra-train:
#   fairseq-hydra-train --config-dir examples --config-name hydra task.data=demo/data checkpoint.save_dir=checkpoints/hydra
common:
  user_dir: alibi_plugin
task:
  _name: language_modeling
  data: ???
  tokens_per_sample: 64
  valid_lengths: 64,256
model:
  _name: transformer_lm_alibi_tiny
  position: alibi
  share_decoder_input_output_embed: true
  dropout: 0
criterion:
  _name: fused_cross_entropy
dataset:
  max_tokens: 1024
  num_workers: 0
optimizer:
  _name: adam
  adam_betas: (0.9, 0.98)
lr_scheduler:
  _name: cosine
  warmup_updates: 300
optimization:
  max_update: 3000
  lr: [0.003]
  clip_norm: 1
checkpoint:
  no_epoch_checkpoints: true
distributed_training:
  distributed_world_size: 1
# By default hydra works in a new folder each time, where relative paths fail and no run resumes.
hydra:
  run:
    dir: .
  output_subdir: null
