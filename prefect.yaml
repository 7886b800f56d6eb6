# Deployments for a Prefect server of your own. See docs/prefect.md.
name: regrow
prefect-version: 3.9.0

# Regrow is installed where the worker runs, so there is no code to fetch.
pull: []

deployments:
  - name: train
    description: Run one job file to its end, healing faults on the way.
    entrypoint: regrow.flows.train:train_job
    work_pool:
      name: regrow
