# A standing cluster for `unlearn submit`. docs/deploy.md fills in the placeholders.
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: unlearn
  namespace: unlearn-sweep
spec:
  rayVersion: "2.61.0"
  authOptions: {mode: token}  # KubeRay makes the token, in a Secret named after the cluster
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 300}
  headGroupSpec:
    serviceType: ClusterIP
    rayStartParams: {num-cpus: "0"}
    template:
      metadata:
        annotations: {cluster-autoscaler.kubernetes.io/safe-to-evict: "false"}
      spec:
        serviceAccountName: unlearn-head
        restartPolicy: Never
        nodeSelector: {eks.amazonaws.com/capacityType: ON_DEMAND}
        securityContext: {runAsNonRoot: true}
        containers:
          - name: ray
            image: YOUR_IMAGE
            env:
              - {name: AWS_DEFAULT_REGION, value: YOUR_AWS_REGION}
              - {name: UNLEARN_CACHE_GB, value: "20"}
            envFrom:
              - secretRef: {name: mlflow-login, optional: true}
            # For Ray itself, the driver, and about 0.5 GB a running Ray Train job.
            resources:
              requests: {cpu: "4", memory: 16Gi, ephemeral-storage: 30Gi}
              limits: {memory: 16Gi}
  workerGroupSpecs:
    - groupName: gpu-1
      replicas: 0
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {}
      template:
        spec:
          serviceAccountName: unlearn-worker
          restartPolicy: Never
          nodeSelector: {eks.amazonaws.com/capacityType: SPOT}
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray
              image: YOUR_IMAGE
              env:
                - {name: AWS_DEFAULT_REGION, value: YOUR_AWS_REGION}
                # The default, half of the node's free disk, could get the pod evicted.
                - {name: UNLEARN_CACHE_GB, value: "240"}
              # Fits a g6.2xlarge beside the node's own pods.
              resources:
                requests: {cpu: "7", memory: 26Gi, nvidia.com/gpu: 1, ephemeral-storage: 260Gi}
                limits: {cpu: "7", memory: 26Gi, nvidia.com/gpu: 1}
