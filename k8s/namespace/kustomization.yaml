# Apply this once, before any overlay. Deleting an overlay leaves these resources in place.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
resources: [namespace.yaml]
components:
  - ../components/prometheus  # remove it where there is no Prometheus operator
