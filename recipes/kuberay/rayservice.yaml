# The decoders of recipes/serve.yaml, behind the Service outrider-serve-svc. See docs/guides/kubernetes.md.
# It needs a Secret named outrider, with the key api-key.
apiVersion: ray.io/v1
kind: RayService
metadata:
  name: outrider
spec:
  serveConfigV2: |
    proxy_location: EveryNode  # KubeRay counts a worker as ready only if it has a proxy
    http_options:
      host: 0.0.0.0
      port: 8000
    applications:
      - name: outrider
        route_prefix: /
        import_path: outrider.serve:build
        args:
          decoders:
            smollm2:
              model: HuggingFaceTB/SmolLM2-1.7B-Instruct
              draft: HuggingFaceTB/SmolLM2-135M-Instruct
              threads: 8
              max_queue: 128
            smollm2-small:
              model: HuggingFaceTB/SmolLM2-360M-Instruct
              method: prompt-lookup
              threads: 8
              autoscaling: {min_replicas: 1, max_replicas: 2, target_sequences: 8}
  rayClusterConfig:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    enableInTreeAutoscaling: true
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # so that no engine runs here
      template:
        spec:
          securityContext: {runAsNonRoot: true}
          containers:
            - name: ray-head
              image: outrider:0.1.0
              env: &env
                - {name: RAY_worker_niceness, value: "0"}  # or Ray's workers run at nice 15
                - name: OUTRIDER_API_KEY  # on every pod, since the HTTP side may run on any
                  valueFrom:
                    secretKeyRef: {name: outrider, key: api-key}
              resources:
                limits: {cpu: "2", memory: 8Gi}
    workerGroupSpecs:
      - groupName: engines
        replicas: 2
        minReplicas: 2
        maxReplicas: 3  # one for each replica that the decoders may have
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: outrider:0.1.0
                env: *env
                resources:
                  limits: {cpu: "8", memory: 24Gi}
