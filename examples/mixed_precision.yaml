command: [mixed_precision.py, --steps, "2000"]
nodes: 2
spares: 1
checkpoints: {every: 200 steps, keep: 2}
