# Tests the image, the bucket and one GPU on simulated logs. Change RUN for each test.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
nameSuffix: -gpu-smoke
labels:
  - pairs: {app.kubernetes.io/instance: gpu-smoke}
    includeSelectors: true
resources: [../../base]
components: [../../site]
configMapGenerator:
  - name: funnelrank-settings
    behavior: merge
    literals: [RUN=gpu-smoke-1, ROWS=1000000]
  - name: funnelrank-job
    behavior: replace
    files: [job.yaml]
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /spec/activeDeadlineSeconds, value: 3600}
  - target: {kind: Job}
    patch: |
      - {op: replace, path: /spec/backoffLimit, value: 1}
      - {op: replace, path: /spec/template/spec/containers/0/command, value: [sh, -c]}
      # On a retry the logs already exist, so `simulate` fails and the scheduler runs anyway.
      # A container's first process gets only the signals that it handles, hence the trap.
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - >-
            trap 'exit 143' TERM;
            funnelrank simulate --rows=$(ROWS) --out=$(STORE)/simulated/$(RUN);
            exec python -m funnelrank.kubernetes once /etc/funnelrank/job.yaml --run=$(STORE)/runs/$(RUN)
            data.train=$(STORE)/simulated/$(RUN) launch.workers=$(WORKERS) launch.cpus_per_worker=$(CPUS_PER_WORKER)
