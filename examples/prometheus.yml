# Makes Prometheus scrape a job that has `metrics: {prometheus: 9400}`.
scrape_configs:
  - job_name: regrow
    static_configs: [{targets: ["127.0.0.1:9400"]}]
