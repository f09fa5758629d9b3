# Put your own features and tasks here. These fit the logs of `funnelrank simulate`.
# The scheduler sets run.dir, data.train, data.valid, launch.workers and launch.cpus_per_worker.
# For the daily overlay, say which labels arrive late, as in `cycle: {windows: {conversion: 7d}}`.
run:
  dir: runs/rehearsal
data:
  train: logs/train
  valid: logs/valid
  group: user_id
features:
  user_id:  {type: id, buckets: 20000000}
  item_id:  {type: id, buckets: 5000000}
  segment:  {type: category}
  category: {type: category}
  device:   {type: category}
  tags:     {type: category, max_size: 1024}
  age:      {type: number}
  price:    {type: number}
tasks:
  click:      {label: click}
  conversion: {label: conversion, given: click, method: esmm}
train:
  batch_size: 32768
  epochs: 1
  validate: {every_steps: 5000, max_rows: 5000000}
checkpoint:
  every_minutes: 15
launch:
  max_failures: 3
monitor:
  host: 0.0.0.0
  port: 9400
