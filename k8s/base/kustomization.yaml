apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [rayjob.yaml, scheduler.yaml, network-policy.yaml]
configurations: [rayjob-fields.yaml]
configMapGenerator:
  - name: funnelrank-job
    files: [job.yaml]
  # The variables in the scheduler's arguments. The site adds STORE, and each overlay RUN.
  - name: funnelrank-settings
    literals: [WORKERS=1, CPUS_PER_WORKER=6]
