global:
  scrape_interval: 15s
rule_files: [alerts.yml]
scrape_configs:
  - job_name: goalstream-api
    authorization:
      credentials_file: /keys/read
    static_configs:
      - targets: ["api:8000"]
  - job_name: goalstream-worker
    dns_sd_configs:
      - names: [worker]
        type: A
        port: 8001
