# One run on CPUs. Change RUN for each new run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
nameSuffix: -cpu
labels:
  - pairs: {app.kubernetes.io/instance: cpu}
    includeSelectors: true
resources: [../../base]
components: [../../components/cpu, ../../site]
configMapGenerator:
  - name: funnelrank-settings
    behavior: merge
    literals: [RUN=cpu-1]
