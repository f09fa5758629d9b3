# For a cluster with the Prometheus operator. One copy serves every job in the namespace.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
resources: [scraping.yaml, rules.yaml]
patches:
  # kube-prometheus-stack reads only the monitors and rules that carry its Helm release's name. Put yours here.
  - target: {group: monitoring.coreos.com}
    patch: |
      - {op: add, path: /metadata/labels, value: {release: kube-prometheus-stack}}
configMapGenerator:
  - name: funnelrank-dashboard
    files: [dashboard.json]
    options:
      disableNameSuffixHash: true
      labels: {grafana_dashboard: "1"}  # what the sidecar in Grafana's Helm chart looks for
