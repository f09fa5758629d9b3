run: {dir: finished}
data: {train: train.parquet, group: user}
features:
  user: {type: id, buckets: 64}
  item: {type: id, buckets: 64}
  colour: category
  price: {type: number, bins: 8}
  slot: {type: category, role: bias}
  tags: category
  taste: vector
  seen: {type: sequence, table: item, query: item, timestamps: seen_at, max_length: 5}
  liked: {type: sequence, buckets: 16}
  trees: {type: leaves, task: click, trees: 3, depth: 2}
tasks:
  click: {label: click}
  buy: {label: buy, given: click, method: esmm}
  spend: {label: spend, given: buy, kind: amount}
model:
  embedding_dim: 4
  experts: 2
  expert_layers: [8]
  tower_layers: []
train: {epochs: 2, balance: uncertainty, batch_size: 64}
checkpoint: {keep: 1}
