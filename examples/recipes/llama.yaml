# Pre-trains a small Llama on the bytes of this project's manual. It needs no download and no GPU.
# For a real run, name a `tokenizer`, your own `data`, and a larger `config`.
recipe:
  config:
    model_type: llama
    hidden_size: 128
    intermediate_size: 352
    num_hidden_layers: 2
    num_attention_heads: 4
    num_key_value_heads: 2
    tie_word_embeddings: true
  tokenizer: bytes
  data: ../../docs/*/*.md
  context: 128
  steps: 300
  global_batch: 16
  lr: 3e-3
nodes: 2
spares: 1
elastic: {min_nodes: 1, max_nodes: 2}
