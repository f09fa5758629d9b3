# `cycle` sets run.dir and data.train for each day. They are here for `check` and `train`.
run:
  dir: runs/daily-once
data:
  train: ../shared/data/kuairand/train
  group: user_id
  item: video_id
features:
  user_id:     {type: id}
  video_id:    {type: id}
  author_id:   {type: id}
  tab:         {type: category}
  tags:        {type: category}
  duration_ms: {type: number}
tasks:
  click: {label: is_click}
  like:  {label: is_like, given: click, method: esmm}
