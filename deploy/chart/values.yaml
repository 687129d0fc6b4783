image:
  repository: ""  # where you pushed deploy/Dockerfile's image
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []  # names

# http(s)://HOST:PORT/BUCKET, or on AWS s3://BUCKET, for snapshots and images.
bucket: ""

# A Secret with SANDROOM_STORE, AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or else those values.
existingSecret: ""
store: ""  # a PostgreSQL URL
accessKeyId: ""
secretAccessKey: ""

# A Secret with SANDROOM_CLUSTER_KEY and SANDROOM_SEAL_KEY. Without it, the first install makes
# them. Set it if your tool runs `helm template`, which would make new ones each time.
existingKeys: ""

previewUrl: ""  # such as https://*.preview.example.com. Without it, no port can be exposed.
listenOn: 0.0.0.0  # "::" in an IPv6 cluster

node:
  replicas: 2
  # The default wall. It decides the pod's privilege: see templates/_helpers.tpl.
  wall: container  # or isolate, gvisor, microvm
  kvmResource: ""  # for microvm: what your device plug-in calls /dev/kvm
  serviceAccountName: ""  # one with a role for the bucket, in the place of the two AWS keys
  maxRooms: 64
  pool: 2
  drainSeconds: 600  # how long a stopping node waits for rooms that a move would disturb
  saveSeconds: 120  # how long it then takes to hand them over. With 0, they are closed.
  rates: ""  # a rate card, as TOML
  mcpPolicy: ""  # a policy, as TOML
  env: []
  volumeClaim: {}  # a claim's spec, for SANDROOM_HOME. By default that goes with the pod.
  # The rooms are inside these. A node keeps them under a memory limit: see docs/reference/memory.md.
  resources:
    requests: {cpu: "2", memory: 8Gi}
  maxUnavailable: 1
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 20, utilization: {cpu: 70, memory: 70}}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

gateway:
  replicas: 2
  hostnames: []  # beside those of the Service and the Ingress
  origins: []
  tlsSecret: ""  # to serve HTTPS itself
  drainSeconds: 30
  env: []
  resources:
    requests: {cpu: 500m, memory: 256Mi}
    limits: {memory: 2Gi}
  maxUnavailable: 1
  autoscaling: {enabled: false, minReplicas: 2, maxReplicas: 10, utilization: {cpu: 70}}
  podAnnotations: {}
  nodeSelector: {}
  tolerations: []

service: {type: ClusterIP, port: 8700, annotations: {}}

ingress:
  host: ""  # with it, there is an Ingress for this name and for previewUrl's
  className: ""
  tlsSecret: ""
  annotations: {}

networkPolicy:
  enabled: true
  clients: []  # peers that may reach the gateways. Empty means all.
  apiServerPorts: [443, 6443, 8443, 16443]  # the last two are minikube's and MicroK8s's
  # Egress rules for PostgreSQL, the bucket and any private registry. Narrow them with `to`.
  backends:
    - ports: [{port: 5432}, {port: 8333}, {port: 9000}]
