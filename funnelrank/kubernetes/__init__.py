"""The programs that the manifests in k8s/ run: the scheduler, and each attempt that it starts on a Ray cluster."""
