# Runs `funnelrank cycle` each night. For CPUs, list components/cpu in place of many-gpus.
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
    literals: [RUN=daily]
patches:
  - target: {kind: RayJob}
    patch: |
      - {op: add, path: /spec/activeDeadlineSeconds, value: 72000}
  - target: {kind: Job}
    patch: |
      # These are the arguments of `funnelrank`. Add --since, --allow-column or --allow-drop here.
      - op: replace
        path: /spec/template/spec/containers/0/args
        value:
          - cycle
          - /etc/funnelrank/job.yaml
          - $(STORE)/logs
          - --out=$(STORE)/cycles/$(RUN)
          - data.valid=0.02  # the share of the rows that is held out for validation and `fuse`
          - launch.workers=$(WORKERS)
          - launch.cpus_per_worker=$(CPUS_PER_WORKER)
      # The Job itself is not applied.
      - {op: add, path: /metadata/annotations, value: {config.kubernetes.io/local-config: "true"}}
replacements:
  - source: {kind: Job, fieldPath: spec}
    targets:
      - select: {kind: CronJob}
        fieldPaths: [spec.jobTemplate.spec]
