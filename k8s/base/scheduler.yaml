# The scheduler checks the job, runs it as a copy of the RayJob template, and exits with that attempt's exit code.
apiVersion: batch/v1
kind: Job
metadata:
  name: funnelrank-scheduler
spec:
  # Each retry has a new cluster and the same run folder, so it resumes from the last checkpoint.
  backoffLimit: 5
  podFailurePolicy:
    rules:
      - action: Ignore  # the scheduler's own pod was lost; the next one takes over the running attempt
        onPodConditions: [{type: DisruptionTarget}]
      - action: FailJob  # a mistake in the job or the data
        onExitCodes: {containerName: scheduler, operator: In, values: [2]}
  template:
    metadata:
      labels: {app.kubernetes.io/component: scheduler}
    spec:
      restartPolicy: Never
      serviceAccountName: funnelrank-scheduler
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: scheduler
          image: funnelrank-cuda
          command: [python, -m, funnelrank.kubernetes]
          args:
            - once
            - /etc/funnelrank/job.yaml
            - --run=$(STORE)/runs/$(RUN)
            - data.train=$(STORE)/logs/train
            - data.valid=$(STORE)/logs/valid
            - launch.workers=$(WORKERS)
            - launch.cpus_per_worker=$(CPUS_PER_WORKER)
          env:
            - {name: TEMPLATE, value: funnelrank-template}
            - name: JOB_UID  # a pod takes over only an attempt that its own Job started
              valueFrom:
                fieldRef: {fieldPath: "metadata.labels['batch.kubernetes.io/controller-uid']"}
          envFrom:
            - configMapRef: {name: funnelrank-settings}
            - secretRef: {name: funnelrank-storage, optional: true}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:  # it checks the job as the head would, and then only waits
            requests: {cpu: 200m, memory: 2Gi}
            limits: {cpu: "2", memory: 8Gi}
          volumeMounts:
            - {name: job, mountPath: /etc/funnelrank, readOnly: true}
      volumes:
        - name: job
          configMap: {name: funnelrank-job}
