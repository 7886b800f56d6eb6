# Deployments for a Prefect server of your own. See docs/reference/prefect.md.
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

  - name: retrain
    description: Train if the data has changed, and promote the new model if it is better.
    entrypoint: regrow.flows.retrain:retrain_job
    parameters:
      # The worker runs in a folder of its own, so the path must be a full one.
      job_file: "{{ $PWD }}/examples/retrain/job.yaml"
    schedules:
      - cron: "0 3 * * *"
        timezone: UTC
    work_pool:
      name: regrow

  - name: govern
    description: Keep a pool of checked nodes, and share it among the jobs that are submitted.
    entrypoint: regrow.flows.govern:govern_cluster
    work_pool:
      name: regrow
