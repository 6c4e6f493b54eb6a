# A RayService for the KubeRay operator. NOT RUN: only checked against schemas. Build deploy/Dockerfile, name it below, and:
#
#   kubectl create secret generic baton --from-literal=BATON_REDIS=redis://... --from-literal=BATON_API_KEY=... \
#     --from-literal=BATON_ADMIN_KEY=... --from-literal=BATON_CLUSTER_SECRET=...
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: baton
spec:
  serveConfigV2: |
    http_options: {host: 0.0.0.0, port: 8000}
    applications:
      - name: baton
        import_path: batonserve.cluster.deployed:application
        args: {model: HuggingFaceTB/SmolLM2-135M-Instruct, device: cuda}
        deployments:
          - name: ingress
            user_config:
              prefill: {min_replicas: 1, max_replicas: 6}
              decode: {min_replicas: 1, max_replicas: 6}
              ingress: {min_replicas: 2, max_replicas: 8}
              gpu_budget: 8
  rayClusterConfig:
    rayVersion: "2.61.0"
    enableInTreeAutoscaling: true
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {}
      template:
        spec:
          containers:
            - name: head
              image: baton:latest
              envFrom: [{secretRef: {name: baton}}]
              resources:
                limits: {cpu: "4", memory: 16Gi}
    workerGroupSpecs:
      - groupName: gpu
        replicas: 2
        minReplicas: 2
        maxReplicas: 8
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: baton:latest
                envFrom: [{secretRef: {name: baton}}]
                resources:
                  limits: {cpu: "8", memory: 48Gi, nvidia.com/gpu: "1"}
