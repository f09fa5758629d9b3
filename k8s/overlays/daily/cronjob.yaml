# A CronJob rather than a RayCronJob, which would start a RayJob even if the previous one is still running.
apiVersion: batch/v1
kind: CronJob
metadata:
  name: funnelrank-scheduler
spec:
  schedule: "0 3 * * *"
  timeZone: Etc/UTC
  concurrencyPolicy: Forbid
  jobTemplate:
    spec: {}  # kustomization.yaml fills this in from base/scheduler.yaml
