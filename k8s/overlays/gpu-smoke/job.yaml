# The scheduler sets run.dir and data.train.
run:
  dir: runs/smoke
data:
  train: logs/train
features:
  user_id: {type: id, buckets: 100000}
  item_id: {type: id, buckets: 100000}
  tags:    {type: category}
  price:   {type: number}
tasks:
  click:      {label: click}
  conversion: {label: conversion, given: click, method: esmm}
train:
  batch_size: 1024
  epochs: 3
checkpoint:
  every_steps: 1000
monitor:
  host: 0.0.0.0
  port: 9400
