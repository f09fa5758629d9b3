# Where a RayJob keeps its labels and its ConfigMap's name, and who names it. Kustomize knows only the built-in kinds.
commonLabels:
  - {kind: RayJob, path: spec/submitterPodTemplate/metadata/labels, create: true}
  - {kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/metadata/labels, create: true}
  - {kind: RayJob, path: "spec/rayClusterSpec/workerGroupSpecs[]/template/metadata/labels", create: true}
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - {kind: RayJob, path: spec/rayClusterSpec/headGroupSpec/template/spec/volumes/configMap/name}
  - kind: RayJob
    fieldSpecs:
      - {kind: Job, path: spec/template/spec/containers/env/value}
      - {kind: CronJob, path: spec/jobTemplate/spec/template/spec/containers/env/value}
