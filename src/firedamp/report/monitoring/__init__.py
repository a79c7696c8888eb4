"""What Prometheus, Grafana and Locust are told."""
