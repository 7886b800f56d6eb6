name: sensors
command: [train.py]
nodes: 2
retrain:
  data: data
  metric: val_loss
  warm_start: true
