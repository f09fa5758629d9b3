# Serves the bundle that the daily job releases. It needs the Secret `funnelrank-server`, with a `token`.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
labels:
  - pairs: {app.kubernetes.io/part-of: funnelrank, app.kubernetes.io/component: server}
    includeSelectors: true
resources: [deployment.yaml, service.yaml]
components: [../site]
configMapGenerator:
  - name: funnelrank-settings
    literals: [BUNDLE=cycles/daily/current]  # under STORE
