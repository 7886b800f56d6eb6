from slurm.fixtures import load as load
