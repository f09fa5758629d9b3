# Tells Kustomize, which knows only the built-in kinds, where a RayJob has labels and references, and what refers to it.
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
