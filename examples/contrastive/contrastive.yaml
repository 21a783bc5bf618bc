model:
  class_path: contrastive.Contrastive
  init_args: {n_components: 5, hidden: [64], lr_scheduler_interval: step}
data: Digits
optimizer:
  class_path: Adam
  init_args: {lr: 0.003}
lr_scheduler:
  class_path: CosineAnnealingLR
  init_args: {T_max: 200}
trainer: {max_steps: 200}
