# One run on many nodes of GPUs. Change RUN for each new run.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
nameSuffix: -gpu-cluster
labels:
  - pairs: {app.kubernetes.io/instance: gpu-cluster}
    includeSelectors: true
resources: [../../base]
components: [../../components/many-gpus, ../../site]
configMapGenerator:
  - name: funnelrank-settings
    behavior: merge
    literals: [RUN=gpu-cluster-1]
