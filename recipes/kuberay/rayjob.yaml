# A sweep on a cluster that lives only as long as it does. See docs/guides/kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: outrider-sweep
data:
  sweep.yaml: |
    name: smollm2
    decoder:
      model: HuggingFaceTB/SmolLM2-1.7B-Instruct
      draft: HuggingFaceTB/SmolLM2-135M-Instruct
    sampling: {max_tokens: 64}
    methods: [auto, speculative, opt-tree, prompt-lookup, suffix-decoding]
    trials: 100
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: outrider-results
spec:
  accessModes: [ReadWriteOnce]  # only the driver writes, and it runs on the head
  resources:
    requests: {storage: 5Gi}
---
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: outrider-sweep
spec:
  entrypoint: outrider tune /etc/outrider/sweep.yaml --out /results/smollm2
  backoffLimit: 2  # a retry carries on from the trials in --out
  shutdownAfterJobFinishes: true
  ttlSecondsAfterFinished: 600
  rayClusterSpec:
    rayVersion: "2.61.0"
    authOptions: {mode: token}
    headGroupSpec:
      rayStartParams: {num-cpus: "0"}  # so that no trial is timed here
      template:
        spec:
          securityContext: {runAsNonRoot: true, fsGroup: 1000}
          containers:
            - name: ray-head
              image: outrider:0.1.0
              env: &env
                - {name: RAY_worker_niceness, value: "0"}  # or Ray's workers run at nice 15
              resources:
                limits: {cpu: "2", memory: 8Gi}
              volumeMounts:
                - {name: sweep, mountPath: /etc/outrider}
                - {name: results, mountPath: /results}
          volumes:
            - {name: sweep, configMap: {name: outrider-sweep}}
            - {name: results, persistentVolumeClaim: {claimName: outrider-results}}
    workerGroupSpecs:
      - groupName: trials
        replicas: 2
        minReplicas: 2
        maxReplicas: 2
        rayStartParams: {}
        template:
          spec:
            securityContext: {runAsNonRoot: true}
            containers:
              - name: ray-worker
                image: outrider:0.1.0
                env: *env
                resources:  # those of the pods that will serve, since the best decoder depends on them
                  limits: {cpu: "8", memory: 24Gi}
