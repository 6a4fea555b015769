apiVersion: 1
providers:
  - name: goalstream
    options:
      path: /etc/grafana/provisioning/dashboards
