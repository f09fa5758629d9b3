run:
  dir: runs/demo/run
data:
  train: runs/demo/train
  valid: runs/demo/valid
  group: user_id
features:
  user_id:  {type: id}
  item_id:  {type: id}
  segment:  {type: category}
  category: {type: category}
  device:   {type: category}
  hour:     {type: category}
  tags:     {type: category}
  age:      {type: number}
  price:    {type: number}
  discount: {type: number}
  rating:   {type: number}
tasks:
  click:      {label: click}
  conversion: {label: conversion, given: click, method: esmm}
train:
  epochs: 1   # to keep the demo short
