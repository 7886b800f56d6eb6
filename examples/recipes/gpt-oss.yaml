# Pre-trains a small GPT-OSS, with its experts, attention sinks and sliding window, on the bytes of
# this project's manual. It needs no download and no GPU.
recipe:
  config:
    model_type: gpt_oss
    hidden_size: 96
    intermediate_size: 96
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    head_dim: 24
    num_local_experts: 4
    num_experts_per_tok: 2
    sliding_window: 32
    router_aux_loss_coef: 0.01
  tokenizer: bytes
  data: ../../docs/*/*.md
  context: 128
  steps: 300
  global_batch: 16
  lr: 3e-3
nodes: 2
spares: 1
elastic: {min_nodes: 1, max_nodes: 2}
