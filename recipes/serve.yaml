# Two decoders behind one OpenAI endpoint, on a running Ray cluster:
#
#     serve deploy recipes/serve.yaml
#
# docs/guides/serving.md explains every key. To ask for an API key, set OUTRIDER_API_KEY on the cluster's nodes, or name an
# `api_key_file`. Do not write it here: Serve stores this file, and shows it.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # Serve's own default is every interface
  port: 8000
applications:
  - name: outrider
    route_prefix: /
    import_path: outrider.serve:build
    args:
      decoders:  # by the name that requests give as `model`
        smollm2:
          model: HuggingFaceTB/SmolLM2-1.7B-Instruct  # or `config: /path/to/best.yaml`, as a sweep wrote it
          draft: HuggingFaceTB/SmolLM2-135M-Instruct
          max_queue: 128
        smollm2-small:
          model: HuggingFaceTB/SmolLM2-360M-Instruct
          method: prompt-lookup
          autoscaling: {min_replicas: 1, max_replicas: 2, target_sequences: 8}
