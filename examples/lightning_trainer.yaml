command: [lightning_trainer.py]
nodes: 2
spares: 1
