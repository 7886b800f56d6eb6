"""Every module that the agent imports by name, when it is needed.

The agent may not import `regrow.training` or a provider: workers and agents share only `core`, and
only a node that uses S3 may load boto3. A test checks each name here, as preloading hides errors.
A provider's spec names its own module for a shared cluster's nodes, in `pool_node_module`.
"""

# Loaded before any worker is forked.
PRELOADED = ("regrow.training.entry", "regrow.training.recall")
RECIPE_LOOP = "regrow.training.recipes.fitting"  # imports transformers, peft and FSDP

# Started in a forked child.
WATCHDOG = "regrow.training.pulse"
FILE_READS = "regrow.training.reads"
SHARD_WRITER = "regrow.training.dictation"

# Loaded only on the nodes that need them.
NVML = "regrow.infra.agent.nvml"
S3_STORAGE = "regrow.infra.aws.node_storage"
