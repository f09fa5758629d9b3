apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: funnelrank
spec:
  selector:
    matchLabels:
      app.kubernetes.io/part-of: funnelrank
  podMetricsEndpoints:
    # With no port named, every port of a pod is a target. Each trainer has one port, and a server has `http`.
    - interval: 15s
      relabelings:
        - {action: keep, sourceLabels: [__meta_kubernetes_pod_container_port_name], regex: "trainer-[0-9]+|http"}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: funnelrank-scraper
spec:
  podSelector:
    matchLabels:
      app.kubernetes.io/part-of: funnelrank
  policyTypes: [Ingress]
  ingress:
    - from:
        - namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: monitoring
          podSelector:
            matchLabels:
              app.kubernetes.io/name: prometheus
      ports:
        - {port: 9400, endPort: 9407}
        - {port: 8080}
