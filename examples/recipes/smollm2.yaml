# Fine-tunes a real pretrained model on this project's manual. Two CPU cores are enough.
recipe:
  model: HuggingFaceTB/SmolLM2-135M-Instruct
  data: ../../docs/*/*.md
  held_out: 2%
  context: 64
  steps: 40
  global_batch: 8
  lr: 1e-4
nodes: 2
spares: 1
elastic: {min_nodes: 1, max_nodes: 2}
