"""On a job's PYTHONPATH beside `fake_nccl`, it has the job's CPUs stand for GPUs."""

import fake_nccl

fake_nccl.install()
