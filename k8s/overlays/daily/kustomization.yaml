# Trains on each day's logs, and releases what passes the gate. For CPUs, list components/cpu in place of many-gpus.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: funnelrank
nameSuffix: -daily
labels:
  - pairs: {app.kubernetes.io/instance: daily}
    includeSelectors: true
resources: [../../base, cronjob.yaml]
components: [../../components/many-gpus, ../../site]
configMapGenerator:
  - name: funnelrank-settings
    behavior: merge
    literals:
      - RUN=daily
      - FIRST_DAY=  # the earliest date to train on: set it to backfill, or to skip a bad day
      - ALLOW_DROP=  # output columns that the next bundle may drop, separated by spaces
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /spec/activeDeadlineSeconds, value: 72000}
  - target: {kind: Job}
    patch: |
      # The gate needs rows that the model has not seen, so validation and fusion take a share of the training logs.
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - daily
          - /etc/funnelrank/job.yaml
          - --runs=$(STORE)/runs/$(RUN)
          - --train=$(STORE)/logs/train
          - --gate=$(STORE)/logs/valid
          - --bundle=$(STORE)/bundles/$(RUN)
          - data.valid=0.02
          - launch.workers=$(WORKERS)
          - launch.cpus_per_worker=$(CPUS_PER_WORKER)
      # The Job itself is not applied.
      - {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}
replacements:
  - source: {kind: Job, fieldPath: spec}
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec]
