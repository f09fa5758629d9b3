# run.py sets run.dir, run.warm_start, data.train and data.valid for each day.
run:
  dir: runs/daily/run
data:
  train: ../shared/data/kuairand/train
  group: user_id
  item: video_id
features:
  user_id:     {type: id, buckets: 100000}
  video_id:    {type: id, buckets: 50000}
  author_id:   {type: id, buckets: 50000}
  tab:         {type: category}
  tags:        {type: category, max_size: 256}
  duration_ms: {type: number}
tasks:
  click: {label: is_click}
  like:  {label: is_like, given: click, method: esmm}
model:
  expert_layers: [64]
  tower_layers: [32]
train:
  batch_size: 512
  epochs: 1
