# Lyu and Fu's Algorithm 1 on their simulation (section V-B):
#   nmca fit --config nmca_lightning/configs/paper.yaml
# last.ckpt holds the result. With --data.mixing random it can be far from the truth.
seed_everything: 0
model:
  class_path: NMCA
  init_args:
    n_components: 2
    encoder: channelwise
    hidden: [256]
    random_start: true
    procrustes_every: 100
    # The paper gives no value for this experiment; this is its demo's.
    reconstruction_weight: 0.001
    learning_rate: 0.001
    # AdamW without decay is Adam.
    weight_decay: 0.0
    keep_best: false
data:
  class_path: Synthetic
  init_args:
    n_samples: 1000
    n_components: 2
    batch_size: 1000
    # Those of the authors' demo, which the paper's trials seem to have kept fixed.
    mixing: authors
    seed: 0
trainer:
  max_steps: 10000
