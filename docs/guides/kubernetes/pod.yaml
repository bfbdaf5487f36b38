# One Pod, with its state in SQLite on a volume. See ../kubernetes.md.
apiVersion: v1
kind: ConfigMap
metadata:
  name: orders-sidecar
data:
  sidecar-config.yaml: |
    schema_version: "1.0"
    sidecar:
      external_port: 9443
      loopback_port: 8080
      tls_cert_file: /run/aac/keys/server.crt
      tls_key_file: /run/aac/keys/server.key
      state_dir: /var/lib/aac/state # a folder below the volume, which the sidecar creates for itself alone
      new_state_until: "2000-01-01T00:00:00Z" # replace it with a time about an hour after you first apply this
      agent_invoke_auth:
        secret_file: /run/aac/agent/pairing.secret
      telemetry:
        sink: /var/lib/aac/state/audit.jsonl
    tenant:
      id: tnt-00000000-0000-4000-8000-000000000000 # replace it with the id that init chose
      key_id: root-v1
      signing_key_file: /run/aac/keys/root.key
    agent:
      spiffe_id: spiffe://example.com/agents/orders
      svid_cert_file: /run/aac/keys/workload.crt
      svid_key_file: /run/aac/keys/workload.key
    trust_anchors: {source: filesystem, directory: /run/aac/trust}
    spiffe_bundles: {source: filesystem, directory: /run/aac/trust}
    replay_protection: {backend: memory, deployment_profile: basic, memory_max_entries: 1000000}
    timeouts: {agent_invoke_timeout_seconds: 60, cross_org_dispatch_timeout_seconds: 60}
    classes_of_action:
      default: {valid_for: 1h}
    access:
      filter_mode: whitelist
    a2a:
      profile: full
      public_base_url: https://orders.example.com
      local_handler_url: http://127.0.0.1:8000/a2a/v1
      card_signing_key_file: /run/aac/keys/card.key
      agent_card: {name: orders}
      max_request_body_bytes: 1048576
      max_json_nesting_depth: 32
      max_json_nodes: 100000
      max_concurrent_requests: 4096
      deadline_seconds: 60
      continuation_authority: {retention_seconds: 3600}
      egress_idempotency:
        state_file: /var/lib/aac/state/outcomes.sqlite
        retention_seconds: 86400
        max_entries_per_pair: 100000000
        max_cached_response_body_bytes: 1100000
        max_reserved_cached_bytes_per_pair: 110000000000000
---
apiVersion: v1
kind: Service
metadata:
  name: orders
spec:
  type: LoadBalancer # it passes TCP through, so TLS ends at the sidecar
  selector: { app: orders }
  ports:
    - { name: https, port: 443, targetPort: https }
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: orders
spec:
  serviceName: orders
  replicas: 1 # never more, because each Pod would have its own policy and its own budgets
  selector:
    matchLabels: { app: orders }
  template:
    metadata:
      labels: { app: orders }
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 80 # calls in progress get a minute to finish
      securityContext:
        runAsNonRoot: true
        fsGroup: 65532
        seccompProfile: { type: RuntimeDefault }
      # The agent starts first and stops last, so that it can finish the calls that the sidecar is draining.
      initContainers:
        - name: agent
          image: registry.example.com/orders-agent:1 # it must listen on 127.0.0.1:8000 only
          restartPolicy: Always
          env:
            - { name: AAC_INVOKE_AUTH_SECRET_FILE, value: /run/aac/agent/pairing.secret }
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: agent, mountPath: /run/aac/agent, readOnly: true }
      containers:
        - name: sidecar
          image: registry.example.com/aac-sidecar:0.2.0
          ports:
            - { name: https, containerPort: 9443 }
          startupProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /healthz }
            timeoutSeconds: 5
          readinessProbe:
            httpGet: { scheme: HTTPS, port: https, path: /readyz }
            periodSeconds: 5
            timeoutSeconds: 5
          lifecycle:
            preStop:
              sleep: { seconds: 5 } # the Service stops sending new connections meanwhile
          resources:
            requests: { cpu: 250m, memory: 256Mi }
          securityContext:
            runAsUser: 65532
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: { drop: [ALL] }
          volumeMounts:
            - { name: config, mountPath: /etc/aac, readOnly: true }
            - { name: keys, mountPath: /run/aac/keys, readOnly: true }
            - { name: agent, mountPath: /run/aac/agent, readOnly: true }
            - { name: trust, mountPath: /run/aac/trust, readOnly: true }
            - { name: state, mountPath: /var/lib/aac }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - { name: config, configMap: { name: orders-sidecar } }
        - { name: keys, secret: { secretName: orders-keys, defaultMode: 288 } } # 288 is mode 0440
        - { name: agent, secret: { secretName: orders-agent, defaultMode: 288 } }
        - { name: trust, configMap: { name: orders-trust } }
        - { name: tmp, emptyDir: {} }
  volumeClaimTemplates:
    - metadata: { name: state }
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: { storage: 10Gi }
