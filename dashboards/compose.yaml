# A stack to try gputrace's dashboards on one machine. It has no passwords, so every port is on loopback.
#
#   docker compose up -d        (Compose 2.23.1 or later)
#   GPUTRACE_EXPORT=elasticsearch:http://localhost:9200,otlp GPUTRACE_METRICS=otlp python serve.py
#
# Grafana is at http://localhost:3000, Kibana at :5601, Jaeger at :16686, and the alerts at :9090/alerts.
name: gputrace

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.144.0
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    configs:
      - { source: collector, target: /etc/otelcol-contrib/config.yaml }

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes: ["prometheus:/prometheus"]
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    configs:
      - { source: prometheus-rules.yaml, target: /etc/prometheus/prometheus-rules.yaml }
      - { source: prometheus, target: /etc/prometheus/prometheus.yml }

  # It keeps traces in memory, so a restart empties it.
  jaeger:
    image: jaegertracing/jaeger:2.11.0
    ports: ["127.0.0.1:16686:16686"]
    environment:
      JAEGER_LISTEN_HOST: 0.0.0.0

  elasticsearch:
    image: docker.elastic.co/elasticsearch/elasticsearch:8.19.4
    ports: ["127.0.0.1:9200:9200"]
    volumes: ["elasticsearch:/usr/share/elasticsearch/data"]
    environment:
      discovery.type: single-node
      xpack.security.enabled: "false"
      ES_JAVA_OPTS: -Xms1g -Xmx1g
    healthcheck:
      test: ["CMD", "curl", "-fs", "http://localhost:9200/_cluster/health?wait_for_status=yellow&timeout=1s"]
      interval: 5s
      retries: 60

  kibana:
    image: docker.elastic.co/kibana/kibana:8.19.4
    ports: ["127.0.0.1:5601:5601"]
    environment:
      ELASTICSEARCH_HOSTS: http://elasticsearch:9200
    depends_on:
      elasticsearch: { condition: service_healthy }
    healthcheck:
      test: ["CMD", "curl", "-fs", "http://localhost:5601/api/status"]
      interval: 5s
      retries: 60

  # Runs once. Kibana has no way to load saved objects from a folder.
  setup:
    image: docker.elastic.co/elasticsearch/elasticsearch:8.19.4 # for its curl
    depends_on:
      kibana: { condition: service_healthy }
    configs: [index-template.json, kibana.ndjson]
    entrypoint: ["bash", "-eo", "pipefail", "-c"]
    command:
      - |
        curl -fsS -X PUT http://elasticsearch:9200/_index_template/traces-gputrace \
          -H 'Content-Type: application/json' --data-binary @/index-template.json
        curl -fsS --retry 10 'http://kibana:5601/api/saved_objects/_import?overwrite=true' \
          -H 'kbn-xsrf: true' -F file=@/kibana.ndjson | grep '"success":true'

  grafana:
    image: grafana/grafana:12.2.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Editor
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/gputrace/prometheus.json
    configs:
      - { source: grafana-sources, target: /etc/grafana/provisioning/datasources/gputrace.yaml }
      - { source: grafana-folder, target: /etc/grafana/provisioning/dashboards/gputrace.yaml }
      - { source: grafana-prometheus.json, target: /etc/grafana/gputrace/prometheus.json }
      - { source: grafana-elasticsearch.json, target: /etc/grafana/gputrace/elasticsearch.json }

volumes:
  elasticsearch:
  prometheus:

configs:
  index-template.json: { file: ./generated/index-template.json }
  kibana.ndjson: { file: ./generated/kibana.ndjson }
  prometheus-rules.yaml: { file: ./generated/prometheus-rules.yaml }
  grafana-prometheus.json: { file: ./generated/grafana-prometheus.json }
  grafana-elasticsearch.json: { file: ./generated/grafana-elasticsearch.json }

  # Spans that come by OTLP go to Jaeger, and are stored in the Collector's own layout, for Discover. The dashboards of
  # spans read what gputrace writes to Elasticsearch itself.
  collector:
    content: |
      receivers:
        otlp:
          protocols:
            grpc: { endpoint: "0.0.0.0:4317" }
            http: { endpoint: "0.0.0.0:4318" }
      exporters:
        prometheus: { endpoint: "0.0.0.0:8889", metric_expiration: 1m, enable_open_metrics: true }
        otlp: { endpoint: "jaeger:4317", tls: { insecure: true } }
        elasticsearch: { endpoint: "http://elasticsearch:9200" }
      service:
        pipelines:
          metrics: { receivers: [otlp], exporters: [prometheus] }
          traces: { receivers: [otlp], exporters: [otlp, elasticsearch] }

  prometheus:
    content: |
      rule_files: [prometheus-rules.yaml]
      scrape_configs:
        - job_name: collector
          scrape_interval: 10s
          honor_labels: true
          static_configs:
            - targets: ["collector:8889"]

  grafana-sources:
    content: |
      apiVersion: 1
      datasources:
        - name: Prometheus
          type: prometheus
          access: proxy
          url: http://prometheus:9090
          isDefault: true
          jsonData:
            timeInterval: 10s
            exemplarTraceIdDestinations: [{ name: trace_id, datasourceUid: jaeger }]
        - name: Jaeger
          uid: jaeger
          type: jaeger
          access: proxy
          url: http://jaeger:16686
        - name: Elasticsearch
          type: elasticsearch
          access: proxy
          url: http://elasticsearch:9200
          jsonData: { index: "traces-gputrace-*", timeField: "@timestamp" }

  grafana-folder:
    content: |
      apiVersion: 1
      providers:
        - name: gputrace
          options: { path: /etc/grafana/gputrace }
