"""Sources of the Grafana and Kibana dashboards."""
