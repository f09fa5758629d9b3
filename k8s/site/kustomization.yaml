# Set your bucket and your images here. Every overlay lists this component last.
apiVersion: kustomize.config.k8s.io/v1alpha1
kind: Component
configMapGenerator:
  - name: funnelrank-settings
    behavior: merge
    literals:
      - STORE=s3://my-bucket/funnelrank
images:
  - {name: funnelrank-cuda, newName: registry.example.com/funnelrank, newTag: 0.3.0-cuda}
  - {name: funnelrank-cpu, newName: registry.example.com/funnelrank, newTag: 0.3.0-cpu}
  - {name: funnelrank-serve, newName: registry.example.com/funnelrank, newTag: 0.3.0-serve}
