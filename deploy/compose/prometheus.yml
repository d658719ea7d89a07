global:
  scrape_interval: 10s

# Docker's DNS lists every container of a service, so replicas and replacements are found by themselves.
scrape_configs:
  - job_name: vlmesh
    dns_sd_configs:
      - { names: [gateway], type: A, port: 8000, refresh_interval: 10s }
      - { names: [tokenizer, vision-encoder, scheduler, llm-stage, standby], type: A, port: 9090, refresh_interval: 10s }
    relabel_configs:
      - { source_labels: [__meta_dns_name], target_label: service }
