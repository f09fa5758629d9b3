apiVersion: v1
kind: Namespace
metadata:
  name: funnelrank
  labels:
    pod-security.kubernetes.io/enforce: restricted
---
# The Ray pods' account. Bind it to a cloud role, or create the Secret `funnelrank-storage`.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: funnelrank
automountServiceAccountToken: false
---
# The schedulers' account. They read and write the bucket too.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: funnelrank-scheduler
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: funnelrank-scheduler
rules:
  - apiGroups: [ray.io]
    resources: [rayjobs]
    verbs: [get, create, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: funnelrank-scheduler
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: funnelrank-scheduler}
subjects:
  - {kind: ServiceAccount, name: funnelrank-scheduler}
---
# The servers' account. It need only read the bundles.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: funnelrank-server
automountServiceAccountToken: false
