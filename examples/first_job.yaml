command: [first_job.py]
nodes: 3
spares: 1
elastic: {min_nodes: 2, max_nodes: 3}
