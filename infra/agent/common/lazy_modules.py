"""Every module that the agent imports by name, when it is needed.

The agent may not import `regrow.training` or a provider: workers and agents share only `core`, and
only a node that uses S3 may load boto3. A test checks each name here, as preloading hides errors.
A provider's spec names its own module for a shared cluster's nodes, in `pool_node_module`.
"""

# Loaded before any worker is forked.
PRELOADED = ("regrow.training.api.entry", "regrow.training.api.elastic_event")
PROTECT = "regrow.training.protection.guard"
FRAMES = "regrow.training.discovery.frames"
RECIPE_LOOP = "regrow.training.recipes.train_loop"  # imports transformers, peft and FSDP

# Started in a forked child.
WATCHDOG = "regrow.training.health.watchdog"
FRAMEWORK_HOOKS = "regrow.training.frameworks.hooks"
FILE_READS = "regrow.training.util.input_tracker"
SHARD_WRITER = "regrow.training.checkpoint.disk.writer_process"
SEEDS = "regrow.training.util.seeds"
MEMORY_PAGES = "regrow.training.util.memory_pages"

# Loaded only on the nodes that need them.
NVML = "regrow.infra.agent.health.nvml"
S3_STORAGE = "regrow.infra.storage.node_storage"
