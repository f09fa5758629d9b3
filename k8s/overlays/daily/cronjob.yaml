# Not a RayCronJob, which starts a RayJob whether or not the one before has ended.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: funnelrank-scheduler
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec: {}  # that of base/scheduler.yaml, as kustomization.yaml changes it
