# For `serve deploy`. An edit of `user_config` restarts nothing; an edit of `args` replaces every replica in turn.
proxy_location: EveryNode
http_options:
  host: 0.0.0.0
  port: 8000
  # ssl_certfile: /etc/baton/chain.pem  # for HTTPS, at this path on every node
  # ssl_keyfile: /etc/baton/key.pem
applications:
  - name: baton
    import_path: batonserve.cluster.deployed:application
    args:  # any setting of `baton serve`
      model: HuggingFaceTB/SmolLM2-135M-Instruct
      device: cuda  # a worker takes one card. With `cpu`, it takes `cpu_threads` cores
      prefill: 1
      decode: 1
    deployments:
      - name: ingress
        user_config:  # the live settings of all three deployments
          prefill: {min_replicas: 1, max_replicas: 1, first_token_ms: 500}
          decode: {min_replicas: 1, max_replicas: 1, inter_token_ms: 50, kv_pressure: 0.85}
          ingress: {min_replicas: 2, max_replicas: 8, streams: 512}
          strict_pools: false  # true keeps each worker to its role
