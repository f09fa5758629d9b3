version: 1
run: {dir: finished, seed: 0}
data:
  train:
  - path: [train.parquet]
    require_success: false
  group: user
  order: shuffled
features:
  user: {type: id, buckets: 64}
  item: {type: id, buckets: 64}
  colour: {type: category}
  price: {type: number, bins: 8}
  slot: {type: category, role: bias}
  tags: {type: category}
  taste: {type: vector}
  seen: {type: sequence, table: item, query: item, encoder: din, max_length: 5, timestamps: seen_at}
  liked: {type: sequence, buckets: 16, encoder: mean, max_length: 50}
  trees: {type: leaves, task: click, trees: 3, depth: 2}
tasks:
  click:
    label: {column: click}
    kind: binary
    weight: 1.0
    lr_scale: 1.0
    stop_gradient: false
    auxiliary: false
  buy:
    label: {column: buy}
    kind: binary
    given: click
    method: esmm
    orphans: ignore
    weight: 1.0
    lr_scale: 1.0
    stop_gradient: false
    auxiliary: false
  spend:
    label: {column: spend}
    kind: amount
    given: buy
    method: block
    orphans: ignore
    weight: 1.0
    lr_scale: 1.0
    stop_gradient: false
    auxiliary: false
model:
  sharing: mmoe
  embedding_dim: 4
  experts:
    shared:
    - {kind: mlp, name: mlp1}
    - {kind: mlp, name: mlp2}
  expert_layers: [8]
  levels: 1
  gate: [softmax]
  gate_dropout: 0.0
  tower: {kind: mlp}
  tower_layers: []
  activation: silu
  dropout: 0.0
  bias:
    tasks: [buy, click, spend]
    layers: [16]
embeddings: {optimizer: rowwise_adagrad, lr: 0.05, sharding: auto, placement: device,
  exchange: float32}
train:
  batch_size: 64
  epochs: 2
  optimizer: {lr: 0.003, warmup_steps: 0, weight_decay: 0.0}
  balance: {kind: uncertainty, lr: 0.025}
  validate: {metric: loss, patience: 2}
  average_steps: 200
  precision: float32
  compile: auto
  log_every_steps: 50
checkpoint: {every_minutes: 20.0, keep: 1}
launch:
  workers: [1, 1]
  backend: auto
  device: auto
  max_failures: 0
monitor: {tensorboard: false}
