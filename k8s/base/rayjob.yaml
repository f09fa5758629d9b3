# This RayJob is a template and never runs. The scheduler copies it for each attempt, and drops `-template` from the name.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: funnelrank-template
  labels: &labels
    app.kubernetes.io/part-of: funnelrank
spec:
  suspend: true
  entrypoint: python -m funnelrank.kubernetes.attempt
  backoffLimit: 0  # the scheduler's Job does the retrying
  preRunningDeadlineSeconds: 3600
  shutdownAfterJobFinishes: true
  submissionMode: K8sJobMode
  submitterPodTemplate:
    metadata:
      labels: *labels
    spec:
      restartPolicy: Never
      serviceAccountName: funnelrank
      securityContext: &pod-security
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: submitter
          image: funnelrank-cuda
          securityContext: &container-security
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: 200m, memory: 512Mi}
            limits: {cpu: "1", memory: 1Gi}
  rayClusterSpec:
    rayVersion: 2.61.0
    authOptions:
      mode: token
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # the driver runs here, and no worker
      template:
        metadata:
          labels: *labels
        spec:
          serviceAccountName: funnelrank
          securityContext: *pod-security
          terminationGracePeriodSeconds: 600
          affinity:
            podAntiAffinity:  # the scheduler must outlive the head's node, to start the next attempt
              preferredDuringSchedulingIgnoredDuringExecution:
                - weight: 100
                  podAffinityTerm:
                    topologyKey: kubernetes.io/hostname
                    labelSelector:
                      matchLabels: {app.kubernetes.io/component: scheduler}
          containers:
            - name: ray-head
              image: funnelrank-cuda
              env:
                # Deleting a RayJob stops its job. By default Ray kills the driver 3 s later, which would cut its log short.
                - {name: RAY_JOB_STOP_WAIT_TIME_S, value: "570"}
              envFrom: &storage
                - secretRef: {name: funnelrank-storage, optional: true}
              lifecycle: &checkpoint-first
                preStop:
                  exec:
                    command: [python, -m, funnelrank.launch.ray_stop]
              securityContext: *container-security
              resources:
                requests: {cpu: "2", memory: 8Gi}
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: job, mountPath: /etc/funnelrank, readOnly: true}
          volumes:
            - name: job
              configMap: {name: funnelrank-job}
    workerGroupSpecs:
      - groupName: trainers
        replicas: 1
        rayStartParams:
          object-store-memory: "1000000000"  # training data bypasses the object store; the default is 30% of the pod
        template:
          metadata:
            labels: *labels
          spec:
            serviceAccountName: funnelrank
            securityContext: *pod-security
            terminationGracePeriodSeconds: 600
            tolerations:
              - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
            containers:
              - name: ray-worker
                image: funnelrank-cuda
                ports:
                  - {name: trainer-0, containerPort: 9400}
                envFrom: *storage
                lifecycle: *checkpoint-first
                securityContext: *container-security
                resources:
                  requests: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                  limits: {cpu: "6", memory: 24Gi, nvidia.com/gpu: "1"}
                volumeMounts:
                  - {name: shared-mem, mountPath: /dev/shm}
            volumes:
              - name: shared-mem  # for NCCL; a container's own /dev/shm is 64 MiB
                emptyDir: {medium: Memory, sizeLimit: 8Gi}
