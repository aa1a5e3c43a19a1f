# What the RayCluster and the RayJob both need.
apiVersion: v1
kind: Namespace
metadata:
  name: unlearn-sweep
---
# KubeRay lets the head's account change pods, for the autoscaler. The workers' account gets no such right.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: unlearn-head
  namespace: unlearn-sweep
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: unlearn-worker
  namespace: unlearn-sweep
automountServiceAccountToken: false
---
# Ray's ports accept this namespace's pods, and the operator, which follows jobs through the dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: ray-only
  namespace: unlearn-sweep
spec:
  podSelector: {}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: {}
    - from:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: kuberay}
      ports:
        - port: 8265
