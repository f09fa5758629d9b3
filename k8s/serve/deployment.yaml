apiVersion: apps/v1
kind: Deployment
metadata:
  name: funnelrank-server
spec:
  # The autoscaler sets the replicas. A new bundle needs no rollout, because the server reloads it by itself.
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    spec:
      serviceAccountName: funnelrank-server
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        runAsUser: 1000
        runAsGroup: 1000
        seccompProfile: {type: RuntimeDefault}
      terminationGracePeriodSeconds: 45
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {app.kubernetes.io/component: server}
      containers:
        - name: server
          image: funnelrank-serve
          # A worker uses one core. With --wait a pod is alive, and not ready, until there is a bundle.
          command: [funnelrank, serve, $(STORE)/$(BUNDLE), --host=0.0.0.0, --port=8080, --workers=2, --wait]
          ports:
            - {name: http, containerPort: 8080}
          env:
            - name: FUNNELRANK_TOKEN
              valueFrom:
                secretKeyRef: {name: funnelrank-server, key: token}
            # To serve from ids, add these two keys to the Secret. The first is the URL of a Valkey or a Redis.
            - name: FUNNELRANK_STATE
              valueFrom:
                secretKeyRef: {name: funnelrank-server, key: state, optional: true}
            - name: FUNNELRANK_EVENTS_TOKEN
              valueFrom:
                secretKeyRef: {name: funnelrank-server, key: events-token, optional: true}
          envFrom:
            - configMapRef: {name: funnelrank-settings}
            - secretRef: {name: funnelrank-server-storage, optional: true}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 60
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 5
            timeoutSeconds: 3
          lifecycle:
            preStop:  # SIGTERM closes the port at once, but the Service may send requests for a few more seconds
              exec:
                command: [sleep, "10"]
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "2", memory: 6Gi, ephemeral-storage: 8Gi}
            limits: {cpu: "2", memory: 6Gi}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - name: scratch  # holds two bundles during a swap
          emptyDir: {sizeLimit: 8Gi}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: funnelrank-server
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: funnelrank-server}
  minReplicas: 2
  maxReplicas: 20
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 60}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: funnelrank-server
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow  # otherwise pods that wait for a first bundle would block a drain
  selector:
    matchLabels: {app.kubernetes.io/component: server}
